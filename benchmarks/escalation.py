"""What the escalation costs a job: its longest pause, a census's time and memory, and a trace.

Each heap is measured in a process of its own, beside a thread that never stops running Python.
"""

import argparse
import gc
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census.census import Surveyor
from stormlog._census.lines import LineWatch
from stormlog._census.probes import Count, InPlaceGrowth
from stormlog._census.tracing import tracing
from stormlog._frozen import copy_process
from stormlog._plugins.discovery import discover
from stormlog._process.threads import spawn

MIB = 2**20
REPEATS = 3


class Record:
    def __init__(self, index):
        self.tokens = [index]


def tree(objects):
    width = round((objects / 2) ** (1 / 3))
    return [[[[n + 0.5] for n in range(width)] for _ in range(width)] for _ in range(width)]


# Each has about the given number of live Python objects.
HEAPS = {
    "one list of records": lambda objects: [Record(index) for index in range(objects // 3)],
    "a dict of lists": lambda objects: {index: [index] for index in range(objects // 2)},
    "a tree, three deep": tree,
    "200 long lists": lambda objects: [
        [[n + 0.5] for n in range(objects // 400)] for _ in range(200)
    ],
}


def measure_heap(name, objects):
    globals()["heap"] = HEAPS[name](objects)
    gc.collect()
    surveyor = Surveyor(inspectors=list(inspectors_of(discover())), failed=print)
    figures = []
    for is_wide in (False, True):
        runs = [beside_a_busy_thread(surveyor, is_wide) for _ in range(REPEATS)]
        assert not any(snapshot.is_cut or snapshot.no_copy for snapshot, _, _ in runs)
        figures += [f"{min(run[1] for run in runs):.2f} s", f"{max(run[2] for run in runs):.3f} s"]
    figures.append(f"{own_memory_of_the_copy(surveyor) / MIB:.0f} MiB")
    copy_process.CLONE_CALLS.clear()
    figures.append(f"{max(beside_a_busy_thread(surveyor)[2] for _ in range(REPEATS)):.3f} s")
    print(f"| {name} | {' | '.join(figures)} |")


def beside_a_busy_thread(surveyor, is_wide=False):
    """The census, how long it took, and the longest that the thread had to wait."""
    taken, longest = [], 0.0
    started = last = time.perf_counter()
    ended = spawn(lambda: taken.append(surveyor.take(time.sleep, is_wide=is_wide)), print)
    while not ended.is_set:
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return taken[0], last - started, max(longest, time.perf_counter() - last)


def own_memory_of_the_copy(surveyor):
    most = 0

    def rest(seconds):
        nonlocal most
        with suppress(psutil.Error):
            copies = psutil.Process().children(recursive=True)
            most = max(most, sum(copy.memory_full_info().uss for copy in copies))

    surveyor.take(rest, is_wide=True)
    return most


def measure_tracing():
    import difflib

    def library_work():
        started = time.thread_time()
        difflib.SequenceMatcher(None, "stormlog" * 50, "longstorm" * 50, False).ratio()
        return time.thread_time() - started

    kept, on, off = [], threading.Event(), threading.Event()
    watch = LineWatch([InPlaceGrowth([Count(id(kept), id(list))])], allowance_s=600, longest_s=600)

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=2_000_000)
    parser.add_argument("--heap", choices=HEAPS)
    options = parser.parse_args()
    if options.heap:
        measure_heap(options.heap, options.objects)
        sys.exit()
    print(
        "| Heap | Census | Longest pause | Wide census | Longest pause | The copy's own memory"
        " | Longest pause with no copy |\n|---|--:|--:|--:|--:|--:|--:|",
        flush=True,
    )
    for heap_name in HEAPS:
        subprocess.run([sys.executable, *sys.argv, "--heap", heap_name], check=True)
    measure_tracing()
