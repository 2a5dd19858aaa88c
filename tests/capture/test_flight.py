"""Real jobs that really run out of memory on the CPU."""

import subprocess
import sys
import textwrap

import pytest

import stormlog
from stormlog._model.observations import OutOfMemory
from support import MIB, TENSORFLOW_ALONE, cli, run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS binds only on Linux")

LIMIT = """
import os, resource, sys, time
def allow(mib):
    mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + mib * 2**20, resource.RLIM_INFINITY))
"""
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
# Each makes `count` float32 values, and says this if it cannot.
FRAMEWORKS = {
    "numpy": ("import numpy as np", "np.ones(count, 'float32')", "MemoryError"),
    "torch": ("import torch", "torch.ones(count)", "RuntimeError"),
    "jax": ("import jax", "jax.numpy.ones(count).block_until_ready()", "RESOURCE_EXHAUSTED"),
    "tensorflow": (
        f"{TENSORFLOW_ALONE}; import tensorflow as tf",
        "tf.ones(count)",
        "ResourceExhaustedError",
    ),
}


def job(folder, source, *options, exit_code=1):
    source = LIMIT + textwrap.dedent(source)
    return run_job(folder, source, *options, env=ON_THE_CPU, exit_code=exit_code)


@pytest.fixture(scope="module", params=FRAMEWORKS)
def exhausted(request, tmp_path_factory):
    """A search for a size that fits, and then more blocks of it than the limit allows."""
    imports, make, error = FRAMEWORKS[request.param]
    source = f"""
        {imports}
        from stormlog._capture.recorder import active
        def make(count):
            return {make}
        def attempt(count):
            return make(count)
        def search():
            for count in (2**46, 2**45, 2**24):
                try:
                    attempt(count)
                    return count
                except Exception:
                    # PyTorch's error is Python's own class, which only a sample can notice.
                    while {request.param == "torch"} and not active[0]._flight._stored:
                        time.sleep(0.01)
        def train(count):
            batches = [make(count) for _ in range(6)]
            allow(140)
            while len(batches) < 30:
                batches.append({make})
        train(search())
    """
    run = job(tmp_path_factory.mktemp(request.param), source)
    assert error in run.process.stderr.partition("\nStormlog: out of memory")[0]
    return run


def test_exhaustion_is_told_with_its_request_line_limit_and_holder(exhausted):
    oom = exhausted.report["findings"][0]
    assert (exhausted.report["status"], oom["severity"]) == ("oom", "critical")
    assert (oom["cause"], oom["evidence"]["requested_bytes"]) == ("host_memory", 64 * MIB)
    assert oom["location"]["line"] == exhausted.line_of("batches.append")
    assert oom["holder"] == "batches in train()"
    assert oom["evidence"]["holders"][0]["bytes"] >= 6 * 64 * MIB
    assert "ulimit -v" in oom["why"]
    assert oom["evidence"]["last_seconds"][-1]["parts"]["job"] > 0
    assert "Exception ignored" not in exhausted.process.stderr


def test_the_errors_that_it_caught_before_are_told_apart(exhausted):
    (caught,) = [f for f in exhausted.report["findings"] if f["evidence"].get("caught")]
    assert (caught["severity"], caught["cause"]) == ("low", "request_too_large")
    assert caught["location"]["function"] == "make"


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    source = """
        import gc, weakref, numpy as np
        from stormlog._capture import flight
        # On a busy machine the census can outlast the usual pause.
        flight._PAUSE_S = 60
        gc.disable()
        def step(count, kept):
            activations = np.ones(2**20)
            kept.append(weakref.ref(activations))
            np.ones(count)
        kept = []
        for _ in range(100):
            try:
                step(2**50, kept)
            except MemoryError as error:
                print(type(error), error, error.__dict__, error.__context__)
            assert kept[-1]() is None
    """
    return job(tmp_path_factory.mktemp("search"), source, exit_code=0)


def test_a_job_that_catches_its_errors_completes_and_its_memory_is_freed_as_usual(search):
    bare = subprocess.run(
        [sys.executable, search.script], capture_output=True, text=True, check=True
    )
    assert search.process.stdout == bare.stdout
    assert (search.report["status"], search.alarms) == ("completed", [])
    (finding,) = search.report["findings"]
    assert (finding["kind"], finding["evidence"]["count"]) == ("oom", 100)


def test_no_error_is_lost_from_the_count_while_the_sampler_is_held_up(tmp_path):
    source = """
        import time, numpy as np
        from stormlog._capture import flight
        from stormlog._process.threads import get_ident, own_threads

        class Slow(float):
            def __lt__(self, other):
                time.sleep(0.02 * (get_ident() in own_threads))
                return False

        # It is compared in the midst of counting.
        flight._ALWAYS_STORED, flight._STORE_EVERY_S = 0, Slow()
        for _ in range(200):
            try:
                np.ones(2**50)
            except MemoryError:
                pass
            time.sleep(0.002)
    """
    events = run_job(tmp_path, source).recording.events(OutOfMemory)
    assert sum(event.count for event in events) == 200


def test_of_many_caught_errors_few_are_stored_and_one_is_examined(search):
    events = search.recording.events(OutOfMemory)
    assert len(events) < 50
    (examined,) = [event for event in events if event.devices]
    assert examined.devices[0].holders[0].name == "activations in step()"


@pytest.mark.parametrize(
    ("handler", "status"), [("sys.exit(1)", "oom"), ("pass\nsys.exit(1)", "failed")]
)
def test_an_exit_from_inside_the_handler_is_the_errors_doing(tmp_path, handler, status):
    run = job(tmp_path, f"import numpy as np\ntry: np.ones(2**50)\nexcept MemoryError: {handler}")
    (finding,) = run.report["findings"]
    assert (run.report["status"], finding["location"]["line"]) == (status, run.line_of("np.ones"))


@pytest.mark.parametrize("handler", ["return traceback.format_exc()", "raise"])
def test_an_error_that_a_worker_relays_is_blamed_on_the_workers_line(tmp_path, handler):
    source = f"""
        import multiprocessing, traceback
        def load():
            try:
                bytearray(2**50)
            except MemoryError:
                {handler}
        raise RuntimeError(multiprocessing.get_context("fork").Pool(1).apply(load))
    """
    run = job(tmp_path, source)
    assert run.report["findings"][0]["location"]["line"] == run.line_of("(2**50)")


def test_a_signal_that_arrives_while_an_error_is_noted_still_reaches_the_job():
    source = """
        import signal, sys, time
        from stormlog._process import caught_errors
        class Full(Exception): pass
        class Late(Exception):
            def __init__(self, text, seconds): super().__init__(text)
        def time_out(number, frame): raise Late("too late", 5)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, time_out)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        caught_errors.when_released(Full, lambda error: signal.raise_signal(*error.args))
        def work(number):
            Full(number)
            for _ in range(100): time.sleep(0.01)
        for number in (signal.SIGINT, signal.SIGALRM):
            try:
                work(number)
            except (KeyboardInterrupt, Late) as error:
                print(repr(error), type(error) in (KeyboardInterrupt, Late))
        work(signal.SIGTERM)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "KeyboardInterrupt() True\nLate('too late') True\n"
    assert (result.returncode, result.stderr) == (7, "")


def test_a_list_of_small_objects_is_named_with_next_to_no_memory_left(tmp_path):
    source = """
        def collect():
            rows = []
            while True: rows.append(bytes(200))
        time.sleep(0.2)
        allow(60)
        collect()
    """
    assert "rows in collect() (" in job(tmp_path, source).report["findings"][0]["why"]


def test_a_leak_and_the_failure_that_it_led_to_are_one_story(tmp_path):
    source = """
        import numpy as np
        def train():
            history = []
            while True:
                history.append(np.ones(2**19))
                time.sleep(0.04)
        allow(700)
        train()
    """
    run = job(tmp_path, source)
    oom, leak = run.report["findings"]
    assert (oom["kind"], leak["kind"], oom["holder"]) == ("oom", "leak", "history in train()")
    assert oom["location"]["line"] == run.line_of("history.append")
    # The parts of the peak follow the findings, and name it too.
    assert run.process.stderr.partition("What filled")[0].count("history in train()\n") == 1
    accepting = ("--accept", "history", "--fail-on", "critical")
    assert cli("analyze", "recording", *accepting, cwd=tmp_path).returncode == 1


def test_the_line_is_on_disk_before_a_kill_which_alone_is_no_oom(tmp_path):
    source = """
        import glob
        def is_written():
            return any('"function":"load"' in open(f).read() for f in glob.glob("*/*/events*"))
        def load():
            data = b"x" * (200 * 2**20)
            time.sleep(0.5)
            while not is_written(): time.sleep(0.1)
            os.kill(os.getpid(), 9)
        load()
    """
    run = job(tmp_path, source, exit_code=137)
    assert run.report["peak"]["location"]["function"] in ("load", "is_written")
    assert [finding["kind"] for finding in run.report["findings"]] == ["killed"]


def test_a_recorded_block_leaves_the_errors_class_as_it_was(tmp_path):
    import numpy as np

    with pytest.raises(MemoryError) as raised, stormlog.record(tmp_path, disable="escalation"):
        np.ones(2**50)
    assert not hasattr(raised.type, "__del__")
    (oom,) = stormlog.analyze(tmp_path).findings
    assert (oom.severity, oom.evidence["no_census"]) == (
        "critical",
        "the search for holders is switched off",
    )
