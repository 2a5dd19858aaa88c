"""calls.py TOOL FRAMEWORK: time calls that both Stormlogs have, as each line of input says."""

import json
import os
import resource
import sys
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager
from functools import partial

import workloads

import stormlog

INTERVAL_S = 0.01
CALLS = 2000
_, FRAMEWORK = sys.argv[1:]


def facade(part):
    names = {
        "jax": ("JAXMemoryProfiler", "MemoryTracker"),
        "tensorflow": ("TFMemoryProfiler", "TensorFlowMemoryTracker"),
    }
    module = __import__(f"stormlog.{FRAMEWORK}", fromlist=["*"]) if FRAMEWORK in names else stormlog
    return getattr(module, names.get(FRAMEWORK, ("CPUMemoryProfiler", "CPUMemoryTracker"))[part])


def expect(count, wanted, what):
    if count < wanted:
        sys.exit(f"it recorded {count} {what}, and not {wanted:.0f} or more")


@contextmanager
def tracking(tracker):
    tracker.start_tracking()
    yield tracker
    tracker.stop_tracking()


def pause(seconds):
    """Keep the CPU busy, and return the time that it took."""
    started_s = time.thread_time()
    while (took_s := time.thread_time() - started_s) < seconds:
        pass
    return took_s


def block_us(block, apart_s=0):
    """The CPU time of all threads, so that work in the background counts."""
    started_s, paused_s = time.process_time(), 0
    for _ in range(CALLS):
        paused_s += apart_s and pause(apart_s)
        with block("region"):
            paused_s += apart_s and pause(apart_s)
    return (time.process_time() - started_s - paused_s) / CALLS * 1e6


def profile_context(apart_s=0):
    profiler = facade(0)()
    cost_us = block_us(profiler.profile_context, apart_s)
    if hasattr(profiler, "get_results"):
        expect(profiler.get_results().function_profiles["region"]["calls"], CALLS, "regions")
    else:
        expect(len(profiler.results), CALLS, "regions")
    return cost_us


def tracker_phase():
    with tracking(stormlog.CPUMemoryTracker()) as tracker:
        cost_us = block_us(tracker.phase)
    expect(len(tracker.get_events("phase_exit")), CALLS, "phases")
    return cost_us


@contextmanager
def recording(**settings):
    with stormlog.record(tempfile.mkdtemp(dir="."), **settings) as block:
        time.sleep(0.3)  # for its first samples and files
        yield block


def phase(apart_s=0):
    from stormlog._model.events import PhaseRuns

    with recording() as block:
        cost_us = block_us(stormlog.phase, apart_s)
    expect(sum(runs.count for runs in stormlog.load(block).events(PhaseRuns)), CALLS, "phases")
    return cost_us


def step():
    calls = 50 * CALLS
    with recording() as block:
        cost_s = timeit.timeit(stormlog.step, timer=time.thread_time, number=calls)
    expect(stormlog.load(block).timeline("steps").last, calls, "steps")
    return cost_s / calls * 1e6


class TimeIsUp(Exception):
    pass


def background_percent(seconds):
    """Of a core. All of the job's own work is on this thread."""

    def clocks():
        return time.monotonic(), time.process_time() - time.thread_time()

    def stop_at(end_s):
        if time.monotonic() > end_s:
            raise TimeIsUp

    started_s, spent_s = clocks()
    try:
        workloads.restless(partial(stop_at, started_s + seconds), pause_s=INTERVAL_S / 3)
    except TimeIsUp:
        now_s, now_spent_s = clocks()
    return 100 * (now_spent_s - spent_s) / (now_s - started_s)


def tracker(seconds):
    with tracking(facade(1)(INTERVAL_S)) as tracker:
        time.sleep(0.3)
        percent = background_percent(seconds)
    if hasattr(tracker, "get_events"):
        samples = tracker.get_events("sample")
    else:
        samples = tracker.get_tracking_results().memory_usage
    expect(len(samples), 0.8 * seconds / INTERVAL_S, "samples")
    return percent


def record(seconds):
    with recording(interval_s=INTERVAL_S) as block:
        percent = background_percent(seconds)
    # Now and then two samples are equal, and only one is stored.
    samples = stormlog.load(block).timeline("rss_bytes").values
    expect(len(samples), 0.7 * seconds / INTERVAL_S, "samples")
    return percent


def read_size():
    descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    os.read(descriptor, 256)
    os.close(descriptor)


def least_sampling(seconds):
    """What any sampler costs that keeps no file open in the job."""
    done = threading.Event()

    def sample():
        while not done.is_set():
            time.sleep(INTERVAL_S)
            read_size()

    threading.Thread(target=sample).start()
    try:
        return background_percent(seconds)
    finally:
        done.set()


def least_region():
    """The system calls that give the size and the high-water mark at both ends."""

    def read():
        resource.getrusage(resource.RUSAGE_THREAD)
        read_size()

    return timeit.timeit(read, timer=time.thread_time, number=2 * CALLS) / CALLS * 1e6


if __name__ == "__main__":
    workloads.use(FRAMEWORK)
    for line in sys.stdin:
        name, *numbers = line.split()
        print(json.dumps(globals()[name](*map(float, numbers))), flush=True)
