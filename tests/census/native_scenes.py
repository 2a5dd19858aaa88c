"""Windows of allocations over small loops, in a process of their own. It prints what each gave."""

import ctypes
import json
import os
import sys
import tempfile
import time
import types

import attrs
import numpy as np

from stormlog._base.errors import StoppedError
from stormlog._census.native import window
from stormlog._census.native.unfreed import AllocationTracer
from stormlog._process.interpreter import own_profilers
from stormlog._process.threads import spawn

malloc, keep_alive = ctypes.CDLL(None).malloc, ctypes.pythonapi.Py_IncRef
malloc.restype, keep_alive.argtypes = ctypes.c_void_p, [ctypes.py_object]
table = (ctypes.c_void_p * 1000)()
STEPS = 400


def traced(step):
    """The window lasts for the steps, however long they take."""
    results, is_done = [], []

    def rest(seconds):
        if is_done:
            for end in list(own_profilers):
                end()
        time.sleep(seconds)

    ended = spawn(lambda: results.append(AllocationTracer().trace(600, rest)), results.append)
    while not (own_profilers or results):
        time.sleep(0.01)
    for number in range(STEPS):
        step(number)
    is_done.append(True)
    ended.wait(300)
    if isinstance(results[0], StoppedError):
        return str(results[0])
    return [attrs.asdict(site) for site in results[0].sites]


def four_lines(number):
    ctypes.memset(malloc(3000), 1, 3000)
    table[number] = malloc(2000)
    keep_alive(np.ones(5000))
    keep_alive([None] * 200)
    np.ones(100_000).sum()


def profiler(*event):
    pass


def with_a_profiler_from_the_middle():
    traced(lambda number: number == STEPS // 2 and sys.setprofile(profiler))
    kept, refusal = sys.getprofile() is profiler, traced(id)
    sys.setprofile(None)
    return kept, refusal


def with_a_fork():
    def step(number):
        if number == 1:
            if not (child := os.fork()):
                os._exit(len(window._profile_functions()))
            codes.append(os.waitpid(child, 0)[1])

    codes = []
    traced(step)
    return codes


def beside(name, module):
    sys.modules[name] = module
    try:
        return traced(id)
    finally:
        del sys.modules[name]


def beside_a_resize():
    module = types.ModuleType("growing")
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print("def grow(array):\n    array.re" + "size(10)", file=file, flush=True)
        module.__file__ = file.name
        return beside("growing", module)


with tempfile.TemporaryFile() as errors:
    usual = os.dup(2)
    os.dup2(errors.fileno(), 2)
    try:
        outcomes = {
            "four lines": traced(four_lines),
            "profiler": with_a_profiler_from_the_middle(),
            "fork": with_a_fork(),
            "greenlet": beside("greenlet", types.ModuleType("greenlet")),
            "resize": beside_a_resize(),
            "modules": [name for name in sys.modules if name.startswith("memray")],
            "profilers": window._profile_functions(),
        }
    finally:
        os.dup2(usual, 2)
    errors.seek(0)
    print(json.dumps(outcomes | {"stderr": errors.read().decode()}))
