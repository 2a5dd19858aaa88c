"""Take censuses of the test's own process, with a step of a job in between."""

import functools
import gc
import linecache
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census import naming
from stormlog._census.census import Surveyor
from stormlog._census.compare import Comparison
from stormlog._census.lines import LineWatch
from stormlog._census.probe_placement import probes_for
from stormlog._census.tracing import tracing
from stormlog._frozen import copy_process
from stormlog._plugins.discovery import discover, extra_plugins
from support import wait_until


def _fail(inspector, reason):
    raise AssertionError(reason)


def with_no_copy():
    """As on a processor whose system calls Stormlog does not know."""
    return mock.patch.dict(copy_process.CLONE_CALLS, clear=True)


@functools.cache
def _inspectors(registered):
    """To find the plugins takes longer than a census, so it is done once for each set of them."""
    return list(inspectors_of(discover()))


class Censuses:
    """`way` is "copy", "asked" for the job itself at its own request, or "pause" beside it."""

    def __init__(self, wide=False, way="copy"):
        inspectors = _inspectors(tuple(extra_plugins.values()))
        self.surveyor = Surveyor(inspectors=inspectors, failed=_fail, job_waits=way == "asked")
        self.comparison, self.wide = Comparison(), wide
        self.in_its_way = nullcontext if way == "copy" else with_no_copy

    def take(self, **options):
        clues = self.comparison.clues
        with self.in_its_way():
            snapshot = self.surveyor.take(time.sleep, clues, is_wide=self.wide, **options)
        assert (snapshot.no_copy is None) == (self.in_its_way is nullcontext), snapshot.no_copy
        self.comparison.add(snapshot)
        return snapshot

    def groups(self, device="host"):
        suspects = [s for s in self.comparison.suspects(device) if s.is_confirmed]
        return naming.grouped(suspects, device)

    def gains(self, step, *, steps=4, censuses=4, device="host"):
        """What gains most while `step` is called, largest first."""
        for _ in range(censuses):
            for _ in range(steps):
                step()
            self.take()
        return [group.gain(device, group.span_s) for group in self.groups(device)]

    @contextmanager
    def watching(self):
        """Trace the top holder from another thread, as the escalation does."""
        is_lasting = self.comparison.is_lasting
        with self.in_its_way():
            probes = probes_for(self.groups()[:1], is_lasting, self.surveyor, time.sleep)
        assert probes != [None]
        watch = LineWatch(probes, allowance_s=60, longest_s=60)
        started, over = threading.Event(), threading.Event()

        def trace():
            with tracing(watch, self.surveyor.shield):
                started.set()
                over.wait()

        thread = threading.Thread(target=trace)
        thread.start()
        wait_until(started.is_set)
        try:
            yield watch
        finally:
            over.set()
            thread.join()

    def line(self, step):
        """The source of the line at which the top holder grows."""
        with self.watching() as watch:
            for _ in range(4):
                step()
        (location,) = watch.locations()
        return location and linecache.getline(location.file, location.line).strip()


@contextmanager
def small_heap():
    """Hide all that is there already, such as the frameworks, as they slow a wide census down."""
    gc.freeze()
    try:
        with mock.patch.object(gc, "unfreeze", lambda: None):
            yield
    finally:
        gc.unfreeze()


def allocated(*objects):
    """Python's allocator rounds each up to 16 bytes."""
    return sum(-(-sys.getsizeof(obj) // 16) * 16 for obj in objects)


def held(name, device="host", way="copy"):
    """The holder of that name, in a census taken now."""
    nodes = Censuses(way=way).take().nodes[1:]
    (holder,) = [h for n in nodes if (h := naming.holder(n, device)).name == name]
    return holder
