"""A decorator measures a function's work, also where that goes on after the call has returned."""

import asyncio
import contextlib
import functools
import inspect
import threading
import time
import weakref

import pytest

import stormlog
from stormlog._model.events import PhaseRuns
from stormlog.cpu_profiler import CPUMemoryProfiler
from stormlog.testing import FakeDevice, assert_no_leak, registered
from support import MIB

WORK_S = 0.05


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def running(function):
    @functools.wraps(function)
    def wrapper(*args):
        return asyncio.run(function(*args))

    return wrapper


def generator(work):
    yield
    work()


async def coroutine(work):
    await asyncio.sleep(0)
    work()


async def async_generator(work):
    yield
    await asyncio.sleep(0)
    work()


class Handler:
    async def __call__(self, work):
        await coroutine(work)


def drain(items):
    async def main():
        async for _ in items:
            pass

    asyncio.run(main())


def drain_in_tasks(items):
    async def step():
        return await anext(items, "end")

    async def main():
        while await asyncio.create_task(step()) != "end":
            pass

    asyncio.run(main())


def drain_in_threads(items):
    next(items)
    thread = threading.Thread(target=list, args=[items])
    thread.start()
    thread.join()


def enter(block):
    with block:
        pass


def enter_async(block):
    async def main():
        async with block:
            pass

    asyncio.run(main())


KINDS = {
    "generator": (generator, list),
    "generator in threads": (generator, drain_in_threads),
    "coroutine": (coroutine, asyncio.run),
    "async generator": (async_generator, drain),
    "async generator in tasks": (async_generator, drain_in_tasks),
    "context manager": (contextlib.contextmanager(generator), enter),
    "async context manager": (contextlib.asynccontextmanager(async_generator), enter_async),
    "passed-on generator": (passing_on(generator), list),
    "passed-on coroutine": (passing_on(coroutine), asyncio.run),
    "passed-on async generator": (passing_on(async_generator), drain),
    "coroutine that is run": (running(coroutine), bool),
    "partial": (functools.partial(async_generator), drain),
    "object": (Handler(), asyncio.run),
}


@pytest.fixture(scope="module")
def phases(tmp_path_factory):
    device, folder = FakeDevice(), tmp_path_factory.mktemp("kinds")

    def work(size):
        device.allocate(size)
        with stormlog.phase("inner"):
            time.sleep(WORK_S)
        device.free(size)

    with registered(device), stormlog.record(folder):
        for number, (name, (function, use)) in enumerate(KINDS.items(), 1):
            use(stormlog.phase(name)(function)(functools.partial(work, number * MIB)))
        with stormlog.phase("afterwards"):
            pass
    return {
        phase.path: phase for phase in stormlog.analyze(folder).phases if phase.device != "host"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_phase_has_the_peak_and_time_of_the_work(phases, kind):
    phase = phases[kind,]
    assert (phase.count, phase.peak_bytes) == (1, (list(KINDS).index(kind) + 1) * MIB)
    assert phase.duration_s >= WORK_S


def test_what_runs_inside_is_nested_and_what_follows_is_not(phases):
    assert ("afterwards",) in phases
    assert {("async generator", "inner"), ("passed-on coroutine", "inner")} <= phases.keys()


def test_calls_that_are_made_together_or_never_run_do_not_nest(tmp_path):
    handle = stormlog.phase("handle")(passing_on(coroutine))

    async def main():
        await asyncio.gather(handle(int), handle(int))

    with stormlog.record(tmp_path):
        asyncio.run(main())
        stormlog.phase("dropped")(passing_on(generator))(int)
    runs = stormlog.load(tmp_path).events(PhaseRuns)
    assert [run.path for run in runs for _ in range(run.count)] == [("handle",)] * 2 + [
        ("dropped",)
    ]


@pytest.mark.parametrize("kind", ["generator", "coroutine", "async generator", "context manager"])
def test_a_profilers_decorator_and_record_cover_the_work_too(kind, tmp_path):
    from stormlog._profilers.profiling.profiler import decorator

    (function, use), profiler = KINDS[kind], CPUMemoryProfiler()
    use(decorator(function, "work", profiler.profile_context)(lambda: time.sleep(WORK_S)))
    assert [result.duration >= WORK_S for result in profiler.results] == [True]
    use(stormlog.record(tmp_path)(function)(stormlog.step))
    assert stormlog.analyze(tmp_path).steps == 1


@pytest.mark.parametrize("decorate", [stormlog.phase("p"), lambda function: function])
def test_an_async_generator_behaves_as_it_does_undecorated(decorate, caplog):
    seen = []

    class Item:
        pass

    @decorate
    async def echo():
        try:
            seen.append((yield Item()))
            try:
                yield 1
            except KeyError:
                yield "handled"
            yield 2
        finally:
            await asyncio.sleep(0)
            seen.append("closed")

    async def main(left_open):
        items = echo()
        item = weakref.ref(await items.asend(None))
        assert item() is None
        assert (await items.asend("sent"), await items.athrow(KeyError())) == (1, "handled")
        await items.aclose()
        await anext(failing := echo())
        with pytest.raises(ValueError, match="passed"):
            await failing.athrow(ValueError("passed"))
        await anext(left_open)

    # The loop closes this one as it shuts down.
    asyncio.run(main(kept := echo()))
    assert (seen, kept.ag_frame, caplog.text) == (["sent", *["closed"] * 3], None, "")
    assert inspect.isasyncgenfunction(echo)


def test_assert_no_leak_refuses_an_async_generator():
    with pytest.raises(stormlog.StormlogError, match="async_generator that nothing runs"):
        assert_no_leak(lambda: async_generator(int))
