"""What the jobs share. Each trains with a real library, and leaves what it saw in its folder."""

import atexit
import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import stormlog
from stormlog._capture.recorder import active
from support import KERAS_EXTRAS, wait_until

# TensorBoard and Keras import these if they can, which takes seconds.
if os.environ.get("KERAS_BACKEND") != "tensorflow":
    sys.modules["tensorflow"] = None
else:
    sys.modules.update(dict.fromkeys(KERAS_EXTRAS))

facts = {}
atexit.register(lambda: Path("facts.json").write_text(json.dumps(facts)))


class Broken(Exception):
    pass


def record(name, *disabled):
    return stormlog.record(name, interval_s=0.01, disable=("cuda", "escalation", *disabled))


@contextmanager
def record_twice():
    """In the second recording, no plugin finds the steps by itself."""
    with record("recorded"), record("callback-alone", "torch", "tensorflow"):
        yield


def spike():
    """200 MiB that are gone before any hook runs."""
    np.ones(200 * 2**20, np.uint8)


@contextmanager
def expecting_failure():
    with suppress(Broken):
        yield
        raise AssertionError("the error was swallowed")


def fail_twice(train):
    """`train` raises `Broken`. The job goes on with a phase of its own, and then with none."""
    with record("failed"):
        with expecting_failure():
            train()
        with stormlog.phase("afterwards"):
            pass
        with expecting_failure():
            train()
        wait_until(lambda: not active[-1].phases._open)
