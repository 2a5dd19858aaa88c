"""`gpumemprof`, `tfmemprof` and `jaxmemprof`, on real processes and with real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from long_tests import long_case
from profilers.classes.apart import CORE_ALONE
from profilers.classes.own_process import FLAGS, check_files, has_samples
from profilers.files.made import monitored, run, saved

import stormlog
from stormlog._analysis.live.tail import Tail
from stormlog._profilers.commands.arguments import parse
from stormlog._profilers.commands.capture import Capture
from stormlog._profilers.commands.readings import SERIES
from stormlog._profilers.commands.replay import Replay
from stormlog._profilers.profiling.history import History
from stormlog.plugin import Series
from stormlog.telemetry_sink import TelemetrySinkConfig
from stormlog.testing import RecordingBuilder
from support import KERAS_EXTRAS, MIB, ROOT, cli, wait_until, without

BIN = Path(sys.executable).parent
HOLDS = "import sys; block = b'x' * 200 * 2**20; print('ready', flush=True); sys.stdin.read()"


@pytest.fixture(autouse=True)
def in_a_folder_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def start(line, *more):
    tool, *arguments = line.split()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([BIN / tool, *arguments, *more], text=True, **pipes)


def finish(process, code=0):
    output, errors = process.communicate(timeout=180)
    assert process.returncode == code, errors
    return output


def read(name):
    return json.loads(Path(name).read_text())


def test_help_and_analyze_import_no_framework(tmp_path):
    saved(tmp_path / "m.json", monitored([1.0], alerts=[]))
    code = """if True:
        import contextlib, sys, stormlog.cli, stormlog.jax.cli, stormlog.tensorflow.cli
        for module in (stormlog.cli, stormlog.jax.cli, stormlog.tensorflow.cli):
            with contextlib.suppress(SystemExit):
                module.main(["--help"])
        assert "numpy" not in sys.modules
        assert stormlog.cli.main(["analyze", "m.json"]) == 0
        for module in (stormlog.jax.cli, stormlog.tensorflow.cli):
            assert module.main("analyze --input m.json --detect-leaks --optimize".split()) == 0
        assert not {"torch", "jax", "tensorflow"} & sys.modules.keys()
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("gpumemprof track --wandb-project=p", 2, "--wandb-project is not supported"),
        ("tfmemprof diagnose --mlflow", 2, "--mlflow is not supported"),
        ("tfmemprof monitor --interval -1", 2, "--interval"),
        ("jaxmemprof monitor --duration nan", 2, "--duration"),
        ("tfmemprof track", 2, "--output"),
        ("gpumemprof track --rank 2 --world-size 2", 2, "world_size"),
        ("gpumemprof track --pid 4194305", 2, "4194305"),
        ("gpumemprof track --pid 1 -- touch started", 2, "not both"),
        ("gpumemprof track -- no-such-command", 2, "no-such-command"),
        ("gpumemprof track --watchdog -- touch started", 2, "--watchdog"),
        ("tfmemprof monitor --device /FPGA:0 -- touch started", 2, "/FPGA:0"),
        ("tfmemprof monitor --output file/m.json -- touch started", 1, "file/m.json"),
        ("tfmemprof monitor --output . -- touch started", 1, "folder"),
        ("gpumemprof track --telemetry-sink-dir file -- touch started", 1, "file"),
        ("gpumemprof diagnose --output file", 1, "file"),
        ("gpumemprof analyze missing.json", 5, "missing.json"),
        pytest.param(f"gpumemprof analyze {'a' * 300}", 5, "a: File name too long", id="long name"),
        ("gpumemprof analyze file --session-id nobody", 5, "nobody"),
        ("gpumemprof analyze file --output file", 1, "the input"),
        ("jaxmemprof analyze --input file --plot a.xyz", 2, "a.xyz"),
    ],
)
def test_bad_input_is_named_before_any_work(line, code, cause, tmp_path, capsys):
    saved(tmp_path / "file", monitored([1.0], alerts=[]))
    tool, *arguments = line.split()
    try:
        assert run(tool, arguments) == code
    except SystemExit as exit:
        assert exit.code == code
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert os.listdir() == ["file"]


def test_stormlog_query_is_refused_by_name(tmp_path):
    process = cli("query", "sessions", cwd=tmp_path)
    assert process.returncode == 2 and "`stormlog query` of Stormlog 0.4" in process.stderr


def test_with_the_core_alone_gpumemprof_tracks_itself_until_a_signal():
    program = f"{CORE_ALONE}; from stormlog.cli import main; sys.exit(main())"
    process = start("python -c", program, "track", "--format", "json", *FLAGS.split())
    wait_until(lambda: has_samples("sink"), 180)
    process.terminate()
    output = finish(process)
    assert "watches nothing" in output and "PyTorch has no accelerator here" in output
    check_files(process.pid, least_bytes=10 * MIB)


def test_a_running_process_is_watched_and_left_running():
    with start("python -c", HOLDS) as job:
        job.stdout.readline()
        finish(start(f"gpumemprof monitor --pid {job.pid} --duration 0.5 --output out/m.csv"))
        flags = "--interval 0.02 --max-history 3 --telemetry-sink-dir sink --output t.json"
        tracking = start(f"jaxmemprof track --pid {job.pid} {flags}")
        wait_until(lambda: has_samples("sink"))
        tracking.send_signal(signal.SIGINT)
        finish(tracking)
        assert job.poll() is None
    (stamped,) = Path().glob("m_snapshots_*.csv")
    for path in ("out/m.csv", stamped, "t.json", "sink"):
        assert 200 * MIB < stormlog.analyze(path).peak_bytes < 260 * MIB
    results, in_sink = read("t.json"), stormlog.analyze("sink").file.figures["samples"]
    assert len(results["memory_usage"]) == 3 == in_sink - results["history_dropped_samples"]


def test_a_command_keeps_its_output_and_exit_code_and_outlives_the_duration():
    line = "tfmemprof monitor --interval 0.05 --duration 0.2 --output m.json --"
    process = start(line, sys.executable, "-c", f"{HOLDS}; sys.exit(7)")
    wait_until(Path("m.json").exists)
    assert finish(process, 7) == "ready\n"
    results = read("m.json")
    first_reading_s = results["timestamps"][0] - results["session"]["started_at_ns"] / 1e9
    assert results["duration"] == pytest.approx(max(0.2, first_reading_s), abs=1e-6)


def test_a_signal_reaches_the_command_and_its_events_are_saved():
    line = "gpumemprof track --warning-threshold 0 --output t.csv --"
    process = start(line, sys.executable, "-c", HOLDS)
    process.stdout.readline()
    assert "exceeds threshold" in process.stderr.readline()
    process.terminate()
    process.wait(180)
    finish(process)
    report = stormlog.analyze("t.csv")
    assert report.status == "interrupted" and report.peak_bytes > 200 * MIB


def test_a_command_that_ends_at_once_still_gets_its_file():
    finish(start("gpumemprof track --interval 5 --output t.csv --", "sh", "-c", "exit 4"), 4)
    assert stormlog.load_telemetry_events("t.csv")[-1].metadata["exit_code"] == 4


def test_running_out_of_memory_leaves_a_bundle_and_is_a_risk():
    job = sys.executable, "-c", "import time; time.sleep(0.3); bytearray(2**60)"
    finish(start("gpumemprof track --oom-flight-recorder --", *job), 1)
    assert stormlog.analyze("oom_dumps").status == "oom"
    Path("bundles").mkdir()
    finish(start("tfmemprof diagnose --interval 0.05 --output bundles --", *job), 3)
    (bundle,) = Path("bundles").iterdir()
    assert read(bundle / "diagnostic_summary.json")["risk_flags"]["oom_occurred"]
    assert read(bundle / "report.json")["verdict"]["exit_code"] == 3


@pytest.mark.parametrize(("device", "levels"), [(None, [300, 300, 500]), ("host", [50, 50, 50])])
def test_a_jobs_events_are_the_sum_of_its_processes_on_its_device(device, levels, tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("rss_bytes"), [50])
    builder.samples(Series("allocated_bytes", "cuda:1"), [100, 300], interval_s=0.2)
    builder.samples(Series("allocated_bytes", "cuda:1"), [200] * 3, pid=2)
    recording, (_, options) = builder.finish(), parse(stormlog.cli._Tool(), ["track"])
    options.identity, options.sink = {}, None
    capture = Replay(options, device).finish(recording, stormlog.analyze(recording))
    assert (capture.history.levels, capture.peak_bytes) == (levels, max(levels))
    assert {event.device_id for event in capture.events} == {-1 if device else 1}


def test_a_duration_that_was_over_before_the_first_reading_still_has_that(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    recording = builder.samples(Series("rss_bytes"), [50, 60], start_s=0.6).finish()
    _, options = parse(stormlog.cli._Tool(), ["monitor", "--duration", "0.5"])
    options.identity, options.sink = {}, None
    capture = Replay(options, "host").finish(recording, stormlog.analyze(recording))
    assert capture.history.levels == [50]


@pytest.mark.parametrize(("levels", "peak"), [([], None), ([0, 0], 0), ([0, 5], 5)])
def test_an_idle_devices_peak_of_zero_is_a_measurement(levels, peak):
    history = History(10)
    for level in levels:
        history.add_sample(0.0, level)
    assert Capture(session=None, events=[], history=history, facts={}).peak_bytes == peak


def test_a_long_job_is_followed_without_losing_a_sample(tmp_path):
    folder, levels = tmp_path / "recording", [MIB + tick % 7 for tick in range(1500)]
    builder = RecordingBuilder(folder)
    tail = Tail([folder], SERIES, exact_s=60)
    _, options = parse(stormlog.cli._Tool(), ["track"])
    options.identity, options.sink = {}, TelemetrySinkConfig("sink")
    replay = Replay(options, None)
    for first in range(0, len(levels), 300):
        builder.samples(Series("rss_bytes"), levels[first : first + 300], start_s=first / 10)
        for _ in range(2):
            recording = tail.read()
            replay.catch_up(recording, recording.duration_s - 2)
    builder.finish()
    replay.catch_up(recording := tail.read(), 149.95)
    assert len(recording.timeline("rss_bytes").values) < len(levels) / 2
    samples = stormlog.load_telemetry_events("sink")[1:]
    assert [event.allocator_allocated_bytes for event in samples] == levels
    assert sum(event.allocator_change_bytes for event in samples) == levels[-1] - levels[0]


@pytest.mark.parametrize("framework", ["jax", long_case("tf"), long_case("torch")])
def test_the_scenario_finds_what_holds_its_leak(framework, tmp_path):
    module = f"examples.scenarios.{framework}_end_to_end_scenario"
    command = [sys.executable, "-m", module, "--output-dir", tmp_path]
    env = os.environ | (without(*KERAS_EXTRAS) if framework == "tf" else {})
    process = subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "held by outputs" in Path("report.txt").read_text()
    summary = read("diagnose/diagnostic_summary.json")
    assert summary["allocated_bytes"] > 50 * MIB and "fragmentation_ratio" in summary["unmeasured"]
    assert read("diagnose/telemetry_timeline.json")["timestamps"] == []
    assert stormlog.analyze("diagnose").peak_bytes == summary["peak_bytes"]
