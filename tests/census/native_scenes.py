"""Windows of allocations over small loops, in a process of their own. It prints what each gave."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
import time
import types

import attrs
import numpy as np

from stormlog._base.errors import StoppedError
from stormlog._census.native import profiling
from stormlog._census.native.slots import slots_of
from stormlog._census.native.unfreed import AllocationTracer
from stormlog._process.host.mappings import mapped_files
from stormlog._process.interpreter import own_profilers
from stormlog._process.threads import spawn

malloc, keep_alive = ctypes.pythonapi.PyMem_RawMalloc, ctypes.pythonapi.Py_IncRef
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

    ended = spawn(lambda: results.append(AllocationTracer(id).trace(600, rest)), results.append)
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


def after_a_while(step):
    """As in a real leak, the blocks no longer fill holes to which old pointers lead."""
    traced(id)
    for number in [*range(STEPS)] * 3:
        step(number)
    return traced(step)


def in_mid_window(work):
    results = []
    traced(lambda number: number == 1 and results.append(work()))
    return results[0]


def is_open_after_importing_tracemalloc():
    __import__("tracemalloc")
    return bool(own_profilers)


def has_a_profiler_after_a_callback():
    sys.setprofile(None)
    ctypes.CFUNCTYPE(None)(lambda: None)()
    return bool(profiling.own_profile().function)


def opens_a_loaded_library_by_name():
    """A copy of the system's is loaded first, as a framework loads its own CUDA libraries."""
    with open("/proc/self/maps") as maps:
        libc = next(line.split()[-1] for line in maps if "/libc.so" in line)
    with tempfile.TemporaryDirectory() as folder:
        own = ctypes.CDLL(shutil.copy(os.path.join(os.path.dirname(libc), "libanl.so.1"), folder))
        return in_mid_window(lambda: ctypes.CDLL("libanl.so.1")._handle == own._handle)


def profiler(*event):
    pass


def with_a_profiler_from_the_middle():
    traced(lambda number: number == STEPS // 2 and sys.setprofile(profiler))
    kept, refusal = sys.getprofile() is profiler, traced(id)
    sys.setprofile(None)
    return kept, refusal


def profilers_in_a_fork():
    if not (child := os.fork()):
        os._exit(len(profiling.profiles()))
    return os.waitpid(child, 0)[1]


def slots_left_to_memray():
    parts = [file for file in mapped_files() if b"/_memray." in file.path]
    within = range(parts[0].start, parts[-1].end)
    found = (slot for each in slots_of(("malloc", "free", "mmap64")).values() for slot in each)
    return [slot.function for slot in found if slot.value in within and slot.address not in within]


def beside(name, module):
    sys.modules[name] = module
    try:
        return traced(id)
    finally:
        del sys.modules[name]


class ThreadpoolController:
    def _find_libraries_with_dl_iterate_phdr(self):
        return bool(own_profilers)


def is_open_as_threadpoolctl_lists():
    sys.modules["threadpoolctl"] = sys.modules[__name__]
    try:
        return in_mid_window(lambda: ThreadpoolController()._find_libraries_with_dl_iterate_phdr())
    finally:
        del sys.modules["threadpoolctl"]


def while_listing_libraries():
    results = []
    first_only = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: results.append(traced(id)) or 1)
    ctypes.CDLL(None).dl_iterate_phdr(first_only, None)
    return results[0]


def under_a_debugger():
    sys.settrace(profiler)
    try:
        return traced(id)
    finally:
        sys.settrace(None)


def with_a_path_in_latin_1():
    sys.path.append(os.fsdecode(b"/caf\xe9"))
    try:
        return traced(id)
    finally:
        sys.path.pop()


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
            "four lines": after_a_while(four_lines),
            "profiler": with_a_profiler_from_the_middle(),
            "fork": in_mid_window(profilers_in_a_fork),
            "callback": in_mid_window(has_a_profiler_after_a_callback),
            "library": opens_a_loaded_library_by_name(),
            "greenlet": beside("greenlet", types.ModuleType("greenlet")),
            "threadpoolctl": is_open_as_threadpoolctl_lists(),
            "listing": while_listing_libraries(),
            "debugger": under_a_debugger(),
            "latin-1": with_a_path_in_latin_1(),
            "resize": beside_a_resize(),
            "tracemalloc": in_mid_window(is_open_after_importing_tracemalloc),
            "modules": [name for name in sys.modules if name.startswith("memray")],
            "slots": slots_left_to_memray(),
            "profilers": profiling.profiles(),
        }
    finally:
        os.dup2(usual, 2)
    errors.seek(0)
    print(json.dumps(outcomes | {"stderr": errors.read().decode()}))
