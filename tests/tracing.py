"""For jobs whose peak is tested: they stay at a line until the trace has caught up."""

from collections import Counter

_WAITING = '''
import pathlib, select, time
from stormlog._capture.recorder import active
from stormlog._process.host.levels import resident_now

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the trace never caught up"
        select.select([], [], [], 0.01)

def traced(value=None):
    """Until the host's level is on disk."""
    tracer = active[-1].tracer
    until(lambda: tracer._stored_bytes > 0.96 * resident_now().bytes)
    return value

def seen():
    """Until the trace has taken in the host's level, be that a high or not."""
    tracer = active[-1].tracer
    until(lambda: tracer._moved_s and tracer._accounts.level.distance_from(resident_now()) < 2**20)

def counted():
    """Until a census has been taken at this level."""
    escalator = active[-1]._escalator
    until(lambda: not escalator._ended or escalator._ended.is_set)
    escalator._counted_levels["host"] = 1

    def is_counted():
        # On a busy machine one census can use up the allowance for minutes.
        escalator._peak_due_s = escalator._peak_afforded_s = 0
        return escalator._counted_levels.get("host", 0) > 0.9 * resident_now().bytes

    until(is_counted)
    until(lambda: escalator._ended and escalator._ended.is_set)

def history():
    slots = active[-1].sampler._slots
    found = next(s.collector for s in slots if type(s.collector).__name__ == "History")
    # Looks are charged by the clock, which on a busy machine soon uses up their budget.
    found._for_looks.charge(-60)
    return found

def replayed(torch):
    """Until the allocator's mark has been explained."""
    mark = torch.cuda.max_memory_allocated()

    def is_stored():
        devices = history()._devices
        return devices and devices[0].stored_bytes > 0.9 * mark and history()._is_idle

    until(is_stored)

def written(text):
    """Until an event on disk has it."""
    until(lambda: any(text in p.read_text() for p in pathlib.Path().glob("*/*/events-*")))
'''
# As a library's, so that the job's own line stays its innermost.
waiting = compile(_WAITING, "/site-packages/waiting/__init__.py", "exec")
HEADER = "import tracing; exec(tracing.waiting)\n"


def mib_by_line(peak):
    """By the text of each line, up to its first bracket."""
    sizes = Counter()
    for part in peak.parts:
        if part.location:
            sizes[part.location.source.partition("(")[0]] += part.bytes / 2**20
    return sizes
