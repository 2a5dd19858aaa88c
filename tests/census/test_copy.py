"""The frozen copy in which a census is taken, and the brief pause that replaces it at need."""

import ctypes
import fcntl
import gc
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from censuses import Censuses, held, with_no_copy

import stormlog
from stormlog._base.errors import StoppedError
from stormlog._census.safe_read import read_safely
from stormlog._frozen import copy_safety, gil
from stormlog._model.inspectors import Buffer, Contents, Inspector
from stormlog._process.host import process
from stormlog._process.host.headroom import Headroom, Limit
from stormlog._process.host.process import census_of
from stormlog._process.threads import within
from stormlog.plugin import hookimpl
from stormlog.testing import registered
from support import MIB, ROOT, run_job, wait_until

GIB = 1024 * MIB


def in_a_copy(work, rest=time.sleep, **options):
    def checked(limits):
        assert limits.no_copy is None, limits.no_copy
        return work()

    return read_safely(checked, rest, job_waits=False, **options)


def why_no_copy(work=lambda: None):
    return read_safely(lambda limits: limits.no_copy or work(), time.sleep, job_waits=False)


def spin():
    while True:
        pass


def copies():
    found = psutil.Process().children(recursive=True)
    return [child for child in found if child.name() == "stormlog-census"]


@pytest.fixture
def busy_threads():
    """They always wait for the GIL, and count."""
    stop, counts = [], [0]

    def count():
        while not stop:
            counts[0] += 1

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    yield counts
    stop.append(True)
    for thread in threads:
        thread.join()


def test_a_copy_sees_one_moment_though_threads_wait_for_the_gil(busy_threads):
    def work():
        before = busy_threads[0]
        for _ in range(20):
            time.sleep(0)
        return busy_threads[0] - before

    assert [in_a_copy(work) for _ in range(3)] == [0] * 3


def test_no_thread_runs_during_a_hold_and_all_do_after_it(busy_threads):
    with gil.held(60):
        before = busy_threads[0]
        for _ in range(1_000_000):
            pass
        during = busy_threads[0] - before
    assert during == 0
    wait_until(lambda: busy_threads[0] > before)


def test_a_copy_has_no_descriptor_and_is_the_kernels_first_victim():
    def work():
        processes = (os.getpid(), os.getppid())
        scores = [Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in processes]
        return scores, [number for number in range(1024) if is_open(number)]

    def is_open(number):
        try:
            return bool(os.fstat(number))
        except OSError:
            return False

    assert in_a_copy(work) == (["1000\n"] * 2, [])
    assert Path("/proc/self/oom_score_adj").read_text() != "1000\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier tracers are each thread's own")
@pytest.mark.parametrize("way", [nullcontext, with_no_copy])
def test_the_jobs_coverage_tool_is_not_called_during_a_census(way):
    monitoring, started = sys.monitoring, []

    def work(limits):
        return work.__code__ in started

    monitoring.use_tool_id(tool := monitoring.OPTIMIZER_ID, "test")
    try:
        event = monitoring.events.PY_START
        monitoring.register_callback(tool, event, lambda code, offset: started.append(code))
        monitoring.set_local_events(tool, work.__code__, event)
        with way():
            assert not read_safely(work, time.sleep, job_waits=True)
        assert work(None)
    finally:
        monitoring.set_local_events(tool, work.__code__, 0)
        monitoring.free_tool_id(tool)


def test_no_finalizer_runs_in_a_copy(tmp_path):
    class Temporary:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    cycle = Temporary()
    cycle.me = cycle
    del cycle
    in_a_copy(lambda: len([[] for _ in range(300_000)]))
    Censuses(wide=True).take()
    assert {path.name for path in tmp_path.iterdir()} <= {str(os.getpid())}


@pytest.mark.parametrize(
    ("work", "longest_s", "reason"),
    [
        (lambda: ctypes.string_at(8), 600, "the copy of the process crashed"),
        (lambda: threading.Event().wait(), 600, "the copy of the process got stuck"),
        (spin, 0.2, "it took too long"),
    ],
)
def test_a_copy_that_fails_is_ended_and_leaves_no_trace(work, longest_s, reason, capfd):
    with pytest.raises(StoppedError, match=reason):
        in_a_copy(work, longest_s=longest_s)
    assert copies() == []
    assert capfd.readouterr() == ("", "")


def test_a_copy_that_caught_a_bad_moment_is_made_again():
    with mmap.mmap(-1, 1) as attempts:

        def work():
            attempts[0] += 1
            return attempts[0] if attempts[0] > 1 else ctypes.string_at(8)

        assert in_a_copy(work) == 2


def test_a_copy_that_nobody_waits_for_is_ended():
    def rest(seconds):
        if len(copies()) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_a_copy(spin, rest)
    wait_until(lambda: census_of(os.getpid()) is None)


def test_a_copy_dies_with_the_job():
    source = """if True:
        import time
        from census.test_copy import in_a_copy, spin
        in_a_copy(spin)
    """
    with subprocess.Popen([sys.executable, "-c", source], cwd=ROOT / "tests") as job:
        try:
            wait_until(lambda: len(psutil.Process(job.pid).children(recursive=True)) == 2)
            children = psutil.Process(job.pid).children(recursive=True)
        finally:
            job.send_signal(signal.SIGKILL)

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, children)))


def test_a_copy_gives_way_when_memory_gets_short(monkeypatch):
    with mmap.mmap(-1, 1) as is_short:

        def free(headroom):
            return Limit(GIB if is_short[0] else 100 * GIB, "the cgroup's memory")

        def work():
            is_short[0] = True
            spin()

        monkeypatch.setattr(Headroom, "shared", free)
        reason = why_no_copy(work)
    assert reason == "too little was left of the cgroup's memory for a copy of the process"
    assert copies() == []


def test_with_little_memory_there_is_no_copy_and_with_less_no_look(monkeypatch):
    monkeypatch.setattr(Headroom, "shared", lambda _: Limit(200 * MIB, "the host's RAM"))
    assert why_no_copy() == "too little was left of the host's RAM for a copy of the process"
    monkeypatch.setattr(Headroom, "shared", lambda _: Limit(20 * MIB, "the host's RAM"))
    with pytest.raises(StoppedError, match="too little was left of the host's RAM"):
        why_no_copy()


@pytest.mark.parametrize(
    ("path", "text", "reason"),
    [
        ("/proc/self/status", b"Name:\tpython\nVmPin:\t  4096 kB\n", "uses RDMA"),
        ("/proc/sys/vm/overcommit_memory", b"2\n", "strict commit limit"),
    ],
)
def test_there_is_no_copy_where_one_could_do_harm(path, text, reason, monkeypatch):
    def read(asked, real=process.read_file):
        return text if asked == path else real(asked)

    monkeypatch.setattr(process, "read_file", read)
    monkeypatch.setattr(copy_safety, "read_file", read)
    assert reason in why_no_copy()


def test_there_is_no_copy_where_slurm_could_count_it_and_kill(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "50")
    monkeypatch.setattr(Headroom, "shared", lambda _: Limit(100 * GIB, "the host's RAM"))
    assert "the memory that Slurm allows" in why_no_copy()
    monkeypatch.setattr(Headroom, "shared", lambda _: Limit(100 * GIB, "the cgroup's", "job_7"))
    assert why_no_copy() is None


@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_a_mapped_files_lock_is_free_as_soon_as_the_job_closes_it(tmp_path, access):
    (tmp_path / "shard").write_bytes(bytes(4096))
    file = (tmp_path / "shard").open("r+b")
    fcntl.flock(file, fcntl.LOCK_EX)
    mapped = mmap.mmap(file.fileno(), 0, access=access)

    def rest(seconds):
        if len(copies()) == 2:
            mapped.close()
            file.close()
            with (tmp_path / "shard").open() as again:
                fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
            raise StoppedError("it was free")

    with pytest.raises(StoppedError, match="it was free"):
        within(600, lambda: in_a_copy(spin, rest))


UNDER_THE_WATCHER = f"""
    import ctypes, os, resource, signal, sys, time
    sys.path.insert(0, {str(ROOT / "tests")!r})
    import psutil
    from stormlog._census.safe_read import read_safely
    from stormlog._process.host.process import is_census
    from stormlog._process.threads import within
    from support import wait_until

    def copies():
        found = psutil.Process().parent().children(recursive=True)
        return [child for child in found if is_census(child.pid)]

    def spin(limits):
        while True:
            pass

    def beside_a_copy(act, work=spin):
        def rest(seconds):
            if len(copies()) == 2:
                act()
                raise LookupError

        try:
            within(600, lambda: read_safely(work, rest, job_waits=False))
        except LookupError:
            pass
"""


def test_under_the_watcher_a_copy_is_no_child_of_the_jobs_and_is_reaped(tmp_path):
    source = """
    # As a subreaper, it would be handed any orphan.
    ctypes.CDLL(None).prctl(36, 1)
    signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD"))
    beside_a_copy(lambda: print(psutil.Process().children(recursive=True)))
    wait_until(lambda: not copies())
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    run = run_job(tmp_path, UNDER_THE_WATCHER + source, "--disable", "escalation")
    assert run.process.stdout == "[]\n0\n"
    assert len(run.recording.processes) == 1


def test_a_copy_ends_when_the_job_replaces_its_program(tmp_path):
    source = """
    if sys.argv[1:]:
        wait_until(lambda: not copies())
        print("none left")
    else:
        beside_a_copy(lambda: os.execv(sys.executable, [sys.executable, "job.py", "again"]))
    """
    run = run_job(tmp_path, UNDER_THE_WATCHER + source, "--disable", "escalation")
    assert run.process.stdout == "none left\n"


def test_the_copys_memory_is_not_the_jobs(tmp_path):
    """The worker makes the watcher add up shares, of which a copy would take its part."""
    source = """
    import mmap
    import numpy as np
    import stormlog

    def shares():
        timelines = stormlog.load("recording").timelines("pss_bytes")
        return [share for t in timelines if t.series.pid == os.getpid() for share in t.values]

    def fill_and_spin(limits):
        scratch, is_filled[0] = np.ones(2**26), True
        spin(limits)

    def await_readings():
        wait_until(lambda: is_filled[0])
        # The first few may be from before the copy, and not yet written.
        enough = len(shares()) + 6
        wait_until(lambda: len(shares()) >= enough)
        print(os.getpid(), flush=True)

    is_filled, (reading, writing) = mmap.mmap(-1, 1), os.pipe()
    if not os.fork():
        os.close(writing)
        os._exit(len(os.read(reading, 1)))
    data = np.ones(2**24)
    wait_until(lambda: max(shares(), default=0) > data.nbytes)
    beside_a_copy(await_readings, fill_and_spin)
    # An orderly end would free the data while the watcher still reads.
    os._exit(0)
    """
    run = run_job(tmp_path, UNDER_THE_WATCHER + source, "--disable", "escalation")
    pid = int(run.process.stdout)
    assert run.report["peak_bytes"] < 300 * MIB
    assert len(run.recording.processes) == 2
    (job,) = [process for process in run.recording.processes if process.pid == pid]
    shares = list(run.recording.timeline("pss_bytes", process=job).values)
    first = next(index for index, share in enumerate(shares) if share > 128 * MIB)
    assert min(shares[first:]) > 128 * MIB


def test_what_the_job_has_frozen_is_searched_too():
    kept = [[]]
    gc.freeze()
    try:
        assert in_a_copy(lambda: any(obj is kept for obj in gc.get_objects()))
    finally:
        gc.unfreeze()


def test_a_workers_copying_of_pages_is_seen_while_its_parent_has_a_copy(tmp_path):
    source = """
    import numpy as np
    import stormlog

    def private_bytes():
        timelines = stormlog.load("recording").timelines("private_bytes")
        return max((max(t.values) for t in timelines if t.series.pid == worker), default=0)

    def write_and_wait():
        os.write(writing, b"go")
        wait_until(lambda: private_bytes() > data.nbytes)

    data, (reading, writing) = np.ones(2**24), os.pipe()
    if not (worker := os.fork()):
        os.close(writing)
        os.read(reading, 2)
        data += 1
        os._exit(len(os.read(reading, 1)))
    beside_a_copy(write_and_wait)
    print("seen")
    """
    run = run_job(tmp_path, UNDER_THE_WATCHER + source, "--disable", "escalation")
    assert run.process.stdout == "seen\n", run.process.stderr


class Slab:
    pass


class Slabs(Inspector):
    def reader(self, cls):
        return self.read if cls is Slab else None

    def read(self, slab):
        buffer = Buffer(device="toy:0", address=id(slab), size_bytes=MIB, may_be_shared=True)
        return Contents(buffers=[buffer], referents={})

    @hookimpl
    def stormlog_inspectors(self):
        return [self]


@pytest.fixture
def slabs():
    with registered(Slabs(), "slabs"):
        yield


def test_arrays_that_may_be_aliases_are_given_as_an_upper_bound(slabs):
    one, pair = Slab(), [Slab(), Slab()]
    table = str(stormlog.inspect()).splitlines()
    assert any(line.startswith("    <=2.0 MiB  pair in ") for line in table)
    assert any(line.startswith("      1.0 MiB  one in ") for line in table)
    assert any("their sizes are upper bounds" in line for line in table)
    del one, pair


def test_with_no_copy_arrays_are_read_only_while_no_other_thread_runs_the_job(slabs):
    name = "kept in test_with_no_copy_arrays_are_read_only_while_no_other_thread_runs_the_job()"
    kept, done = [Slab() for _ in range(100)], threading.Event()
    assert held(name, "toy:0", "asked").bytes == len(kept) * MIB
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        assert held(name, "toy:0", "asked").bytes == 0
        assert held(name, "host", "asked").opaque_objects == len(kept)
    finally:
        done.set()
        thread.join()


def test_a_brief_pause_finds_a_leak_among_more_than_it_can_measure(tmp_path):
    source = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import numpy as np
        from censuses import Censuses

        index, history = [[n + 0.5] for n in range(1_000_000)], []

        def step():
            history.append(np.ones(2**15))

        censuses = Censuses(way="pause")
        gain = censuses.gains(step)[0]
        print(censuses.comparison.latest.is_cut, gain.holder.name, gain.bytes // gain.items // 1024)
        print(censuses.line(step))
    """
    output = run_job(tmp_path, source, "--disable", "escalation").process.stdout
    assert output == "True history 256\nhistory.append(np.ones(2**15))\n"


def test_with_no_copy_a_leak_on_an_accelerator_gets_a_candidate_and_no_cause(tmp_path):
    source = f"""
        import sys, time
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from censuses import with_no_copy
        from census.test_copy import Slab, Slabs
        import stormlog
        from stormlog._model.observations import Search
        from stormlog.plugin import Collector, Series, hookimpl
        from stormlog.testing import registered

        class Allocator(Collector):
            def sample(self):
                return {{Series("allocated_bytes", device="toy:0"): len(kept) * 2**20}}

            @hookimpl
            def stormlog_collectors(self):
                return [self]

        def lines():
            searches = stormlog.load("inner").events(Search)
            return [gain.location for search in searches for gain in search.gains if gain.location]

        kept = []
        with registered(Slabs(), "slabs"), registered(Allocator(), "toy"), with_no_copy():
            with stormlog.record("inner"):
                while len(kept) < 400 or not lines():
                    for _ in range(50):
                        kept.append(Slab())
                        time.sleep(0.02)
    """
    run = run_job(tmp_path, source, "--disable", "escalation")
    assert run.process.returncode == 0, run.process.stderr
    (leak,) = [f for f in stormlog.analyze(tmp_path / "inner").findings if f.device == "toy:0"]
    assert (leak.cause, leak.holder, leak.location.source) == (
        "unknown",
        "kept",
        "kept.append(Slab())",
    )
    reason = "Stormlog cannot make a copy of the process on this system"
    assert leak.why.startswith("the best candidate")
    assert f"since {reason}" in leak.evidence["missing"]
