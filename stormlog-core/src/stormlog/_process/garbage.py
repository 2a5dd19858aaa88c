"""Keep the job's garbage collections off our threads.

Python collects on whichever thread allocates past the threshold. On ours, that would run the job's
finalizers where some, such as Tk's, abort the process. So while one of our threads is awake near
the threshold, that is raised a little. Switching the collector off would be noticed far sooner.
"""

import gc
from _thread import get_ident

from stormlog._process.free_threading import IS_FREE_THREADED
from stormlog._process.originals import time

# How many containers a sample, and a turn of a census, may make and keep.
FEW, MANY = 200, 50_000
# A thread that is stuck for longer must not keep the job's garbage alive.
_LONGEST_S = 0.25
# In place of the id of a thread that has yet to start.
_EXPECTED = 0

_postponed_s: dict[int, float] = {}
_jobs_threshold = [0]
# All so far, so that a thread which another overtakes does not take one of ours for the job's.
_raised: set[int] = set()


def postpone(room: int) -> None:
    if IS_FREE_THREADED:
        return
    threshold, wanted = gc.get_threshold()[0], gc.get_count()[0] + room
    is_raised = threshold in _raised
    if threshold and threshold < wanted:
        if not is_raised:
            _jobs_threshold[0] = threshold
        # Rounded up, to one of few figures that a job hardly sets itself.
        _raised.add(wanted | 63)
        gc.set_threshold(wanted | 63)
    elif not is_raised:
        return
    _postponed_s[get_ident()] = time.monotonic()


def resume() -> None:
    """The caller must make no container from here until it sleeps."""
    _postponed_s.pop(get_ident(), None)
    # If the job has set a threshold of its own meanwhile, that one stands.
    if is_postponed():
        latest_s = max(_postponed_s.values(), default=None)
        if latest_s is None or time.monotonic() - latest_s >= _LONGEST_S:
            gc.set_threshold(_jobs_threshold[0])


def expect_thread() -> None:
    """Leave the threshold raised for a new thread, whose first frame is a container in 3.10."""
    _postponed_s[_EXPECTED] = time.monotonic()


def thread_began(room: int) -> None:
    postpone(room)
    _postponed_s.pop(_EXPECTED, None)


def is_postponed() -> bool:
    return gc.get_threshold()[0] in _raised


def forget_threads() -> None:
    _postponed_s.clear()
    resume()
