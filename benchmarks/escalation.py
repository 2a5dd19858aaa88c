"""What the escalation costs a job: its longest pause, its scratch memory, and a traced line.

Each heap has two million live Python objects, and is measured in a process of its own.
"""

import gc
import subprocess
import sys
import threading
import time
from pathlib import Path

from stormlog._escalation.census import Elsewhere, Surveyor
from stormlog._escalation.escalator import inspectors_of
from stormlog._escalation.lines import LineWatch
from stormlog._escalation.probes import Probe
from stormlog._escalation.tracing import tracing
from stormlog._host.process import read_memory
from stormlog._plugins import discover

MIB = 2**20


class Record:
    def __init__(self, index):
        self.tokens = [index]


HEAPS = {
    "one list of records": lambda: [Record(index) for index in range(1_000_000)],
    "a dict of lists": lambda: {index: [index] for index in range(2_000_000)},
    "a tree, 126 wide": lambda: [
        [[[n] for n in range(126)] for _ in range(126)] for _ in range(126)
    ],
    "200 long lists": lambda: [[[n] for n in range(10_000)] for _ in range(200)],
}


def measure_heap(name):
    globals()["heap"] = HEAPS[name]()
    gc.collect()
    surveyor = Surveyor(inspectors=list(inspectors_of(discover())), failed=print)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_memory("self").rss_bytes
    figures = []
    for elsewhere in (None, Elsewhere()):
        figures += longest_pause(lambda e=elsewhere: surveyor.take(time.sleep, elsewhere=e))
    scratch = (read_memory("self").peak_bytes - before) / MIB
    print(f"| {name} | " + " | ".join(f"{s:.3f} s" for s in figures) + f" | {scratch:.0f} MiB |")


def longest_pause(census):
    """The census's CPU time, and the longest that a busy thread had to wait."""
    spent, done = [], threading.Event()

    def work():
        census()
        spent.append(time.thread_time())
        done.set()

    # The process's clock stands still while others have the cores, which a wall clock would not.
    longest, last = 0.0, time.process_time()
    threading.Thread(target=work).start()
    while not done.is_set():
        now = time.process_time()
        longest, last = max(longest, now - last), now
    return spent[0], max(longest, time.process_time() - last)


def measure_tracing():
    import difflib

    def library_work():
        started = time.thread_time()
        difflib.SequenceMatcher(None, "stormlog" * 50, "longstorm" * 50, False).ratio()
        return time.thread_time() - started

    kept, on, off = [], threading.Event(), threading.Event()
    watch = LineWatch([Probe(kept, len)], allowance_s=600, longest_s=600)

    def trace():
        with tracing(watch, lambda code: None):
            on.set()
            off.wait()

    bare = library_work()
    threading.Thread(target=trace).start()
    on.wait()
    traced = library_work()
    off.set()
    print(f"\nTracing added {traced - bare:.2f} s, and was charged {watch.spent_s:.2f} s.")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_heap(sys.argv[1])
    else:
        print("| Heap | Census | Its longest pause | Wide census | Its longest pause | Scratch |")
        print("|---|---|---|---|---|---|", flush=True)
        for heap_name in HEAPS:
            subprocess.run([sys.executable, __file__, heap_name], check=True)
        measure_tracing()
