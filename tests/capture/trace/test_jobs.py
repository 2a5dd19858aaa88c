"""The peaks of whole jobs on the host."""

import textwrap

import pytest
from tracing import HEADER, mib_by_line

import stormlog
from stormlog._capture.escalation.escalator import Escalator
from stormlog._capture.recorder import active
from stormlog._model.growth import Growth
from stormlog._model.observations import Census
from stormlog._process.host.levels import Resident
from support import MIB, ROOT, run_job


def peak_of(folder, source, *options, env=(), **more):
    env = {"PYTHONPATH": str(ROOT / "tests"), **dict(env)}
    run = run_job(folder, HEADER + textwrap.dedent(source), *options, env=env, **more)
    report = stormlog.analyze(run.folder)
    assert sum(part.bytes for part in report.peak.parts) == report.peak_bytes
    assert not any("of Stormlog failed" in note for note in report.notes)
    return run, report.peak


def test_a_killed_job_has_its_lines_holders_and_shapes(tmp_path):
    source = """
        import os, signal
        import numpy as np
        pieces = [traced(np.ones((1024, 5120))) for _ in range(3)]
        whole = traced(np.concatenate(pieces))
        counted()
        written('"whole"')
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run, peak = peak_of(tmp_path, source, exit_code=137)
    lines = mib_by_line(peak)
    assert lines["pieces = [traced"] == pytest.approx(120, rel=0.1)
    assert lines["whole = traced"] == pytest.approx(120, rel=0.1)
    whole = next(part for part in peak.parts if part.holder == "whole")
    assert (whole.role, whole.shape, whole.dtype) == ("other arrays", (3072, 5120), "float64")
    assert whole.sampled
    assert run.process.stderr.index("What filled the host") < run.process.stderr.index(
        "at the peak"
    )
    assert [alarm["kind"] for alarm in run.alarms] == ["killed"]


def test_a_refused_request_says_by_how_much_it_missed(tmp_path):
    source = """
        import resource
        import numpy as np
        kept = traced(np.ones(2**24))
        room = resident_now().virtual_bytes + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        np.ones(2**28)
    """
    run, peak = peak_of(tmp_path, source, exit_code=1)
    assert mib_by_line(peak)["kept = traced"] == pytest.approx(128, rel=0.1)
    assert (peak.request.bytes, peak.request.location.source) == (2**31, "np.ones(2**28)")
    assert peak.short_by_bytes == pytest.approx(2**30, abs=300 * MIB)
    assert [alarm["kind"] for alarm in run.alarms] == ["oom"]


def test_a_thread_gets_its_own_line_and_a_loop_the_line_that_grows(tmp_path):
    source = """
        import json, os, threading
        import numpy as np

        def load():
            global first, table
            # So that a sample comes after all that the main thread has touched.
            first = traced(np.ones(2**22))
            table = traced(np.ones(2**23))

        worker = threading.Thread(target=load)
        worker.start()
        worker.join()
        text, rows = json.dumps(list(range(1000, 1400))), []
        tracer = active[-1].tracer
        # On a busy machine the loop is slow enough for a leak, whose search would watch it instead.
        active[-1]._escalator._schedule.postpone(float("inf"))
        source, left = os.open("/dev/zero", os.O_RDONLY), 8000
        while left and len(rows) < 60_000:
            os.read(source, 2**16)
            rows.append(json.loads(text))
            left -= bool(tracer._accounts.lines._shares)
        traced()
    """
    lines = mib_by_line(peak_of(tmp_path, source)[1])
    assert lines["table = traced"] == pytest.approx(64, rel=0.15)
    assert lines["rows.append"] > 80 > 8 * lines["os.read"]


@pytest.mark.parametrize("method", ["fork", "spawn", "spawn in a rank"])
def test_queued_shared_memory_belongs_to_the_line_that_started_the_workers(tmp_path, method):
    source = """
        import multiprocessing, os, pathlib
        path = f"/dev/shm/stormlog-test-{os.getpid()}"

        def work(is_noted, is_queued, is_taken):
            is_noted.wait()
            with open(path, "wb") as file:
                for _ in range(48):
                    file.write(bytes(2**20))
                os.unlink(path)
                is_queued.set()
                is_taken.wait()

        def has_been_sampled():
            rows = "".join(p.read_text() for p in pathlib.Path("recording").glob("w*/samples-*"))
            return rows.count(f",{48 * 2**20}\\n") > 1

        def load():
            events = context.Event(), context.Event(), context.Event()
            (worker := context.Process(target=work, args=events)).start()
            until(lambda: active[-1].tracer._workers_part)
            events[0].set()
            events[1].wait()
            until(has_been_sampled)
            events[2].set()
            worker.join()

        method, *rank = os.environ["METHOD"].split()
        context = multiprocessing.get_context(method)
        if __name__ == "__main__":
            context.Process(target=load).start() if rank else load()
    """
    parts = peak_of(tmp_path, source, env={"METHOD": method})[1].parts
    queue = next(part for part in parts if "queue" in (part.holder or ""))
    assert queue.bytes == pytest.approx(48 * MIB, rel=0.1)
    assert queue.location.source.startswith("(worker := ")


@pytest.mark.parametrize(("mib", "censuses"), [(520, 0), (600, 1)])
def test_a_leap_is_counted_at_once_and_steady_growth_by_its_search(tmp_path, mib, censuses):
    with stormlog.record(tmp_path / "recording"):
        sampler = active[-1].sampler
    escalator, started = Escalator(sampler, {}, tmp_path, lambda: None, forked=False), []
    sampler.now_s, escalator._start = lambda: 5.0, started.append
    escalator._host_growth = Growth(start_s=0, end_s=4, start_bytes=0, bytes=400 * MIB)
    escalator.count(Resident(mib * MIB))
    assert len(started) == censuses


def test_what_imports_take_is_baseline_and_costs_no_census(tmp_path):
    library = tmp_path / "site-packages" / "large.py"
    library.parent.mkdir()
    # It stays in the import until the trace has seen the rise.
    library.write_text(
        "import __main__ as job\n"
        "table = b'x' * 2**27\n"
        "job.until(lambda: job.active[-1].tracer._accounts.level.bytes > len(table))\n"
    )
    source = """
        import sys
        sys.path.append("site-packages")
        import large
        escalator = active[-1]._escalator
        until(lambda: len(sys.modules) in escalator._module_counts)
        times_s = [0]
        active[-1].sampler.observers.append(lambda time_s, _: times_s.append(time_s))
        until(lambda: times_s[-1] > escalator._imported_s + 1)
        escalator.wait(60)
        traced()
    """
    run, peak = peak_of(tmp_path, source)
    assert (peak.parts[0].role, peak.parts[0].bytes > 2**27) == ("baseline", True)
    assert not run.recording.events(Census)


def test_coverage_and_a_debugger_keep_their_lines_and_the_peak_has_its_own(tmp_path):
    source = """
        import bdb, coverage

        def load():
            rows = []
            for _ in range(12):
                rows.append(traced(bytes([1]) * 2**23))
            return rows

        class Stepper(bdb.Bdb):
            def user_line(self, frame):
                stops.append(frame.f_code.co_name)

        measured, stops = coverage.Coverage(data_file=None, include=[__file__]), []
        with measured.collect():
            first = load()
        second = Stepper().runcall(load)
        print(len(measured.get_data().lines(__file__)), stops.count("load"))
    """
    run, peak = peak_of(tmp_path, source)
    assert run.process.stdout == "4 27\n"
    assert mib_by_line(peak)["rows.append"] == pytest.approx(192, rel=0.1)


def test_the_trace_can_be_switched_off(tmp_path):
    source = """
        import numpy as np
        kept = np.ones(2**24)
        counted()
    """
    run, peak = peak_of(tmp_path, source, "--disable", "trace")
    assert (peak.parts[0].holder, peak.parts[0].location) == ("kept", None)
    assert not any("peak_traced" in path.read_text() for path in run.folder.glob("*/events-*"))
