"""Windows in which memray, left to itself, would crash the job or hang it.

Under PYTHONMALLOC=debug, each dead frame and each wrong free is a crash. It prints the line
that the window blamed.
"""

import _ctypes
import ctypes
import faulthandler
import gc
import json
import sys
import threading
import time
import weakref
from _thread import allocate_lock

from stormlog._census.native.unfreed import AllocationTracer
from stormlog._process.interpreter import end_profiling, own_profilers
from stormlog._process.threads import Flag, spawn

malloc = ctypes.pythonapi.PyMem_RawMalloc
results, is_done, numbers, opening = [], [], [], allocate_lock()


def rest(seconds):
    if own_profilers and opening.locked():
        opening.release()
    if is_done:
        end_profiling()
    Flag().wait(seconds)


def failed(error):
    results.append(error)
    opening.release()


def start_a_window():
    """To acquire `opening` then waits for it, in a call that gives no event."""
    opening.acquire()
    return spawn(lambda: results.append(AllocationTracer(id).trace(600, rest)), failed)


def brief():
    pass


def a_collection_is_due():
    """The containers that we have made bring it on, and the next call's frame starts it."""
    gc.callbacks.append(lambda phase, counts: None)
    ended = start_a_window()
    opening.acquire()
    brief()
    return ended


def a_task_is_being_cancelled():
    def inner():
        try:
            yield
        except KeyError:
            ended = start_a_window()
            opening.acquire()
            yield ended

    def outer(depth):
        yield from outer(depth - 1) if depth else inner()

    task = outer(3)
    next(task)
    return task.throw(KeyError)


def a_variable_is_about_to_be_dropped():
    batch = set()
    reference, ended = weakref.ref(batch), start_a_window()
    opening.acquire()
    time.sleep(0)
    del batch
    assert reference() is None
    return ended


def make_long_decimals():
    """Their digits come from Python's allocator, through a variable that began as malloc."""
    import decimal

    decimal.getcontext().prec = 200
    numbers.extend(1 / decimal.Decimal(number) for number in range(3, 30))


def a_library_has_its_own_allocator():
    make_long_decimals()
    ended = start_a_window()
    opening.acquire()
    numbers.pop()
    _ctypes.dlclose(_ctypes.dlopen("libm.so.6"))
    numbers.pop()
    return ended


def a_library_sets_its_own_allocator():
    ended = start_a_window()
    opening.acquire()
    make_long_decimals()
    return ended


def a_threads_name_is_no_text():
    thread = threading.Thread(target=brief)
    thread._name = 3
    ended = start_a_window()
    opening.acquire()
    thread.start()
    thread.join()
    return ended


def a_debugger_starts_and_quits():
    def quit_at_a_return(frame, event, _):
        if event == "return":
            raise KeyError
        return quit_at_a_return

    ended = start_a_window()
    opening.acquire()
    brief()
    for _ in range(5000):
        malloc(3000)
    for _ in range(3):
        sys.settrace(quit_at_a_return)
        try:
            brief()
        except KeyError:
            bytes(3000)
    return ended


faulthandler.dump_traceback_later(300, exit=True)
ended = globals()[sys.argv[1]]()
time.sleep(0)
for _ in range(5000):
    malloc(3000)
is_done.append(True)
ended.wait(300)
numbers.clear()
print(json.dumps([site.location.source for site in results[0].sites if site.location][:1]))
