"""Looking inside the job runs none of its code, keeps nothing alive and changes nothing."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from censuses import Censuses, held, small_heap

from support import MIB

CALLS = []
WAYS = [(False, "copy"), (False, "asked"), (True, "asked")]


@pytest.fixture(scope="module", autouse=True)
def quick_censuses():
    with small_heap():
        yield


def tell(name, result=None):
    def method(*arguments):
        CALLS.append(name)
        return result

    return method


class Meta(type):
    __hash__ = tell("class hash", 0)
    __eq__ = tell("class eq", False)
    __getattr__ = tell("class getattr")


NOSY = {
    "__len__": tell("len", 0),
    "__iter__": tell("iter", iter(())),
    "__reversed__": tell("reversed", iter(())),
    "__getitem__": tell("getitem"),
    "__repr__": tell("repr", ""),
    "__str__": tell("str", ""),
    "__bool__": tell("bool", True),
    "__sizeof__": tell("sizeof", 0),
    "__getattribute__": tell("getattribute"),
    "__eq__": tell("eq", False),
    "__hash__": lambda self: 1,
    **{name: property(tell(name)) for name in ("__dict__", "__class__", "nbytes", "base", "items")},
}


@pytest.mark.parametrize("wide", [False, True])
def test_no_code_of_the_users_runs(wide):
    """In the job itself, since a copy would keep its calls to itself."""

    def nosy(base, *arguments):
        return Meta(f"Nosy{base.__name__}", (base,), dict(NOSY))(*arguments)

    blocks = [np.ones(MIB, "u1") for _ in range(3)]
    plain = nosy(object)
    object.__setattr__(plain, "block", blocks[0])
    things = [
        plain,
        nosy(list, [blocks[1]] * 300),
        nosy(dict, {plain: blocks[2]}),
        nosy(tuple, [plain]),
        nosy(set, [plain]),
        nosy(np.ndarray, (MIB,), "u1"),
        nosy(Exception),
    ]
    del blocks, plain
    CALLS.clear()
    Censuses(wide, "asked").take()
    holder = held("things in test_no_code_of_the_users_runs()", way="asked")
    assert CALLS == []
    assert (holder.items, holder.array_bytes) == (len(things), 4 * MIB)


def test_a_proxy_is_opened_without_asking_the_object_behind_it():
    wrapt = pytest.importorskip("wrapt")
    nosy = type("Nosy", (), {"__getattribute__": tell("getattribute", "")})
    proxies = [wrapt.ObjectProxy({"block": np.ones(MIB, "u1")}), wrapt.ObjectProxy(nosy())]
    CALLS.clear()
    name = "proxies in test_a_proxy_is_opened_without_asking_the_object_behind_it()"
    holder = held(name, way="asked")
    assert CALLS == []
    assert (holder.items, holder.array_bytes) == (len(proxies), MIB)


@pytest.mark.parametrize(("wide", "way"), WAYS)
def test_nothing_is_kept_alive_even_with_the_collector_off(wide, way):
    gc.disable()
    try:
        teacher, kept = np.ones(MIB, "u1"), []
        alive = weakref.ref(teacher)
        censuses = Censuses(wide, way)
        censuses.gains(lambda: kept.append(np.ones(MIB, "u1")), censuses=2)
        censuses.line(lambda: kept.append(np.ones(MIB, "u1")))
        del teacher
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("wide", "way"), WAYS)
def test_a_census_leaves_no_garbage(wide, way):
    kept, censuses = [], Censuses(wide, way)
    gc.collect()
    gc.disable()
    try:
        censuses.gains(lambda: kept.append(np.ones(MIB, "u1")), censuses=3)
        assert gc.collect() == 0
    finally:
        gc.enable()


class Keeper(list):
    pass


def test_a_traced_holder_is_freed_as_soon_as_the_job_drops_it():
    box, censuses = {"kept": Keeper()}, Censuses()
    alive = weakref.ref(box["kept"])
    censuses.gains(lambda: box["kept"].append(np.ones(MIB, "u1")))
    with censuses.watching():
        box["kept"].append(None)
        assert alive() is not None
        # On one line, in which no tracer could let go of it.
        assert (box.clear(), alive()) == (None, None)


def test_a_traced_job_can_resize_its_array_and_an_images_resize_costs_no_line():
    kept, censuses, lengths = [], Censuses(), []
    image = SimpleNamespace(resize=lambda size: np.ones(size, "u1"))

    def step():
        kept.append(image.resize(MIB))
        rows = np.ones(8)
        rows.resize(9)
        # From 3.14 NumPy refuses a call with a branch in it, traced or not.
        if sys.version_info < (3, 14):
            rows.resize(
                len(rows) if kept else 0,
            )
        lengths.append(len(rows))

    censuses.gains(step)
    assert censuses.line(step) == "kept.append(image.resize(MIB))"
    assert lengths == [9] * len(kept)


@pytest.mark.parametrize("kind", ["List", "Tuple"])
@pytest.mark.parametrize("length", [20, 10_000])
def test_a_sequence_that_native_code_has_yet_to_fill_is_passed_over(kind, length):
    """ElementTree's parser keeps such a list. It is counted in a copy, which may crash."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)
    owner = SimpleNamespace(data=np.ones(MIB, "u1"))
    owner.unfilled = make((f"Py{kind}_New", ctypes.pythonapi))(length)
    assert Censuses().take().roles["host"]["other"] >= MIB


def test_a_thread_that_builds_tuples_survives_censuses_of_everything():
    errors, stop = [], threading.Event()

    def build():
        try:
            while not stop.is_set():
                tuple(token for token in range(3000))
        except SystemError as error:
            errors.append(error)

    thread, censuses = threading.Thread(target=build), Censuses(wide=True, way="asked")
    thread.start()
    try:
        for _ in range(2):
            censuses.take()
    finally:
        stop.set()
        thread.join()
    assert errors == []


def test_a_collection_that_falls_due_while_threads_are_listed_does_not_hang():
    """Freeing a `threading.local` takes the lock that the listing holds."""
    source = """if True:
        import gc, threading
        from stormlog._census.roots import running_frames

        for allocations in range(1, 20):
            gc.collect(0)
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + allocations // 2)
            running_frames()
            gc.set_threshold(700)
        print(gc.isenabled())
    """
    assert subprocess.check_output([sys.executable, "-c", source], timeout=60) == b"True\n"


@pytest.mark.parametrize("way", ["copy", "asked"])
def test_the_interpreters_settings_are_as_they_were(way):
    kept, censuses = [], Censuses(way=way)
    before = sys.getswitchinterval(), sys.gettrace(), gc.isenabled(), gc.get_threshold()
    censuses.gains(lambda: kept.append(np.ones(MIB, "u1")))
    assert censuses.line(lambda: kept.append(np.ones(MIB, "u1")))
    assert (sys.getswitchinterval(), sys.gettrace(), gc.isenabled(), gc.get_threshold()) == before


def test_the_jobs_own_tracer_goes_on_undisturbed():
    kept, censuses, calls = [], Censuses(), []

    def step():
        kept.append(np.ones(MIB, "u1"))

    def tracer(frame, event, argument):
        calls.append(frame.f_code is step.__code__)

    censuses.gains(step)
    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        censuses.line(step)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert sum(calls) == 4


class Tagged(np.ndarray):
    pass


def test_a_long_chain_of_arrays_is_measured_to_its_end():
    newest = None
    for _ in range(2 * sys.getrecursionlimit()):
        earlier, newest = newest, Tagged(1024, "u1")
        newest.earlier = earlier
    del earlier
    holder = held("newest in test_a_long_chain_of_arrays_is_measured_to_its_end()")
    assert holder.array_bytes == 2 * sys.getrecursionlimit() * 1024
    while newest is not None:
        newest = newest.earlier
