"""Holders inside libraries, tasks that never end, and data that is gathered on purpose."""

import asyncio
import importlib
import itertools
import sys
import threading
import time
import types
from contextlib import closing

import attrs
import pytest
from censuses import Censuses, small_heap

import stormlog
from stormlog._analysis.leak.holders import of_gain
from stormlog._census.lines import LineWatch
from stormlog._census.probes import Count, InPlaceGrowth
from stormlog._census.search import Searcher
from stormlog._census.source.gathering import gathering_at
from stormlog._model.records import Location
from support import write_job

pytestmark = pytest.mark.usefixtures("without_the_other_tests")

LIBRARY = """
    import functools

    class Registry:
        plots = {}

        @classmethod
        def enter(cls, plot):
            cls.plots[id(plot)] = plot  # plots

        @classmethod
        def leave(cls, plot):
            del cls.plots[id(plot)]

    def plot():
        Registry.enter(bytearray(50_000))

    def close(plot):
        Registry.leave(plot)

    _sessions = []

    def _forget(session):
        _sessions.remove(session)

    def connect():
        _sessions.append(bytearray(50_000))  # _sessions

    @functools.cache
    def _compiled(key):
        return bytearray(50_000)

    def match(key):
        return _compiled(key)  # _compiled

    class Meter:
        def __init__(self):
            self.values = []

        def update(self, value):
            self.values.append(value)
            self.undo = self.values.remove

        def annotate(self):
            self.undo = self.values.remove

        def reset(self):
            setattr(self, "values", [])

    class Family:
        def __init__(self):
            self._members = {}

        def labels(self, key):
            self._members[key] = bytearray(50_000)

        def remove(self, key):
            del self._members[key]

    class Runner:
        def __init__(self):
            self._outputs, self.log = [], []

        def run(self, work, keep_outputs=True):
            self._keep_outputs = keep_outputs
            self._step(work)

        def _step(self, work):
            output = work()
            if self._keep_outputs:
                self._outputs.append(output)  # _outputs
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "acme-1.4.dist-info").mkdir(parents=True)
    (site / "acme-1.4.dist-info" / "RECORD").write_text("acme.py,,\n")
    write_job(site, LIBRARY, "acme.py")
    monkeypatch.syspath_prepend(site)
    with small_heap():
        yield importlib.import_module("acme")
    del sys.modules["acme"]


def searched(step, *, wide=True):
    """The explanation of the holder that gains most."""
    searcher = Searcher(attrs.evolve(Censuses().surveyor, job_waits=True), time.sleep, print)
    searcher.is_wide, facts = wide, searcher.facts
    for only_lengths in (True, False):
        for _ in range(12):
            step()
        searcher.take(only_lengths=only_lengths)
    censuses = Censuses()
    censuses.comparison = searcher.comparison
    group = censuses.groups()[0]
    facts.find_name(group)
    facts.find_lines([group], itertools.repeat(step, 6), 60, 60)
    facts.read_source(group)
    return of_gain(facts.gain(group, "host", group.span_s))


def kept_at(found):
    with open(found.library.file) as file:
        return file.readlines()[found.library.line - 1].rpartition("# ")[2].strip()


def test_a_librarys_registry_gets_the_call_that_frees_it(acme):
    found = searched(lambda: acme.plot())
    assert found.holder == "acme.Registry.plots"
    assert "acme.plot()" in found.location.source
    assert (str(found.library), kept_at(found)) == ("acme 1.4", "plots")
    assert found.advice.startswith("Call acme.close() ")


def test_a_library_that_keeps_outputs_gets_the_argument_that_stops_it(acme):
    runner = acme.Runner()
    found = searched(lambda: runner.run(lambda: bytearray(50_000)), wide=False)
    assert kept_at(found) == "_outputs"
    assert found.advice == "Pass keep_outputs=False to Runner.run()."


def test_what_only_a_library_can_free_looks_like_its_bug(acme):
    found = searched(lambda: acme.connect())
    assert (found.holder, kept_at(found)) == ("acme._sessions", "_sessions")
    assert "acme._forget()" in found.advice
    assert "bug in acme 1.4" in found.advice


def test_a_librarys_cache_is_named_and_is_not_the_users_to_rewrite(acme):
    keys = itertools.count()
    found = searched(lambda: acme.match(next(keys)))
    assert (found.holder, kept_at(found)) == ("acme._compiled", "_compiled")
    assert "acme._compiled.cache_clear()" in found.advice
    assert "maxsize" not in found.advice


def test_what_the_user_adds_to_a_librarys_object_is_not_blamed_on_the_library(acme):
    runner = acme.Runner()
    found = searched(lambda: runner.log.append(bytearray(50_000)), wide=False)
    assert found.library is None
    assert "acme" not in found.advice


def test_an_owners_reset_is_named_and_a_method_that_only_mentions_removal_is_not(acme):
    meter = acme.Meter()
    found = searched(lambda: meter.update(bytearray(50_000)), wide=False)
    assert found.advice.startswith("Call meter.reset() ")


def test_a_method_that_frees_is_named_on_the_users_own_object(acme):
    latency, keys = acme.Family(), itertools.count()
    found = searched(lambda: latency.labels(next(keys)), wide=False)
    assert found.advice.startswith("Call latency.remove() ")


def test_a_bug_is_reported_to_the_distribution_that_has_the_file(acme, tmp_path):
    site = tmp_path / "site-packages"
    (site / "acme-1.4.dist-info").rename(site / "py_acme-1.4.dist-info")
    found = searched(lambda: acme.connect())
    assert found.library.name == "acme"
    assert "bug in py-acme 1.4" in found.advice


def test_what_pythons_own_modules_keep_is_not_the_users_to_clear():
    with closing(asyncio.new_event_loop()) as loop:
        found = searched(lambda: loop.call_later(60, id, bytearray(50_000)), wide=False)
    assert found.advice.startswith("Python's asyncio keeps ")
    assert found.library is None


def test_threads_that_never_end_get_the_line_that_starts_them():
    def beat(payload):
        stop.wait()

    def connect():
        threading.Thread(target=beat, args=[bytearray(50_000)]).start()

    stop = threading.Event()
    try:
        for _ in range(30):
            connect()
        found = searched(connect, wide=False)
    finally:
        stop.set()
    assert found.holder.startswith("threads running ")
    assert "threading.Thread(" in found.location.source
    assert "54 threads" in found.why
    assert found.gain.bytes == pytest.approx(12 * 50_000, rel=0.2)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code does not know its class")
def test_timers_are_named_as_such_and_are_to_be_cancelled():
    def handle():
        timer = threading.Timer(3600, id, [bytearray(50_000)])
        timer.finished = stop
        timer.start()

    stop = threading.Event()
    try:
        for _ in range(30):
            handle()
        found = searched(handle, wide=False)
    finally:
        stop.set()
    assert found.holder == "threads running Timer.run()"
    assert found.advice.startswith("Keep each Timer, and cancel() it ")


def test_the_watch_itself_adds_no_reference_to_the_code_that_runs():
    def coroutine():
        yield

    running = coroutine()
    count = Count(id(coroutine.__code__), id(types.CodeType), start=0, stop=1)
    watch = LineWatch([InPlaceGrowth([count])], allowance_s=60, longest_s=60)
    for frame in (sys._getframe(), running.gi_frame) * 3:
        watch.see(frame, False)
    assert watch.locations() == [None]


def test_a_watch_is_not_charged_for_the_time_that_its_thread_had_to_wait():
    waiting = types.SimpleNamespace(growth=lambda: time.sleep(0.2))
    watch = LineWatch([waiting], allowance_s=0.2, longest_s=600)
    watch.see(sys._getframe())
    assert 0 < watch.spent_s < 0.2
    assert not watch.is_over


def test_tasks_that_never_end_get_the_line_that_starts_them():
    async def wait_for(closed, result):
        await closed.wait()

    async def serve():
        closed, tasks = asyncio.Event(), set()

        def handle():
            tasks.add(asyncio.create_task(wait_for(closed, bytearray(50_000))))

        for _ in range(10):
            handle()
        await asyncio.sleep(0)
        found = searched(handle, wide=False)
        return found, stormlog.inspect(found.holder).holder

    found, inside = asyncio.run(serve())
    assert inside.items >= 34
    assert inside.children[0].bytes >= 50_000
    assert found.holder.startswith("tasks running ")
    assert found.holder.endswith("wait_for()")
    assert "create_task" in found.location.source
    assert "34 tasks" in found.why
    assert "cancel" in found.advice


@pytest.mark.parametrize(
    ("loop", "after", "expected"),
    [
        ("for path in paths: kept.append(pd.read_csv(path))", "pd.concat(kept)", "read_csv"),
        ("for p in ps:\n a = np.load(p)\n kept[p] = a['x'] / 255", "train(kept)", "load"),
        ("for p in ps: kept.append(np.asarray(Image.open(p).convert()))", "f(kept)", "open"),
        ("for p in ps:\n a = np.load(p)\n kept.append(model(a))", "np.stack(kept)", "computed"),
        ("for path in paths: kept.append(np.load(path))", "print(len(kept))", None),
        ("for path in paths: kept.append(np.load(path))", "done()", None),
        ("for step in steps: kept.append(advance())", "save(kept[-1])", None),
        ("while True: kept.append(np.load(get()))", "np.stack(kept)", None),
    ],
)
def test_the_source_shows_whether_a_loop_gathers_data(tmp_path, loop, after, expected):
    path = write_job(tmp_path, f"kept = []\n{loop}\n{after}\n")
    found = gathering_at(Location(file=str(path), line=2 + loop.count("\n")), "kept")
    assert (found and (found.read_by or "computed")) == expected


def test_a_data_set_that_reads_its_files_as_it_is_built_needs_no_use_beside_it(tmp_path):
    source = "def __init__(self, paths):\n for path in paths:\n  self.kept.append(Image.open(path))"
    found = gathering_at(Location(file=str(write_job(tmp_path, source)), line=3), "kept")
    assert found.read_by == "open"
