"""Run a seeded job of random mutations twice, bare and under censuses, and compare what it saw."""

import faulthandler
import importlib
import itertools
import random
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext

from censuses import with_no_copy

import stormlog
from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census.census import Surveyor
from stormlog._plugins.discovery import discover
from support import LONG

_HUNG_AFTER_S = 120


def outcomes(job_class, seed, steps):
    """What each operation returned, raised or warned of. Every public method is an operation."""
    job, seen = job_class(random.Random(seed)), []
    names = [name for name in vars(job_class) if not name.startswith("_")]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(steps):
            faulthandler.dump_traceback_later(_HUNG_AFTER_S, exit=True)
            name = job.random.choice(names)
            try:
                result = repr(getattr(job, name)())
            except Exception as error:  # noqa: BLE001 - it is an outcome
                result = f"raised {type(error).__name__}"
            seen.append(f"{name}: {result} {[str(each.message)[:80] for each in warned]}")
            warned.clear()
    faulthandler.cancel_dump_traceback_later()
    return seen


@contextmanager
def censuses(faults):
    """Take them back to back, in a copy and in the job itself by turns."""
    stop, taken = threading.Event(), []
    inspectors = list(inspectors_of(discover()))
    surveyor = Surveyor(inspectors=inspectors, failed=lambda _, reason: faults.add(reason))

    def take():
        for count in itertools.count(1):
            try:
                with nullcontext() if count % 2 else with_no_copy():
                    surveyor.take(time.sleep, is_wide=count % 20 == 19)
                taken.append(count)
            except Exception as error:  # noqa: BLE001 - it is an outcome
                faults.add(repr(error))
            if stop.is_set():
                return

    thread = threading.Thread(target=take)
    thread.start()
    try:
        yield taken
    finally:
        stop.set()
        thread.join()


def _compare(job_class, seed, steps):
    # The first run also has the warnings that a framework gives only once.
    outcomes(job_class, seed, steps)
    bare, faults = outcomes(job_class, seed, steps), set()
    with (
        tempfile.TemporaryDirectory() as folder,
        stormlog.record(f"{folder}/recording", interval_s=0.01, disable="escalation"),
        censuses(faults) as taken,
    ):
        watched = outcomes(job_class, seed, steps)
    succeeded = {line.partition(":")[0] for line in bare if ": raised " not in line}
    return {
        "censuses": len(taken),
        "differences": [pair for pair in zip(bare, watched, strict=True) if pair[0] != pair[1]][:3],
        "faults": sorted(faults),
        "never_succeeded": sorted({line.partition(":")[0] for line in bare} - succeeded),
    }


def compare(framework, steps):
    """A result for each seed."""
    faulthandler.enable()
    job_class = importlib.import_module(f"{__name__}.{framework}_job").Job
    seeds, steps = (range(1, 6), 10 * steps) if LONG else ([1], steps)
    return [_compare(job_class, seed, steps) for seed in seeds]
