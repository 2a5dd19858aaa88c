"""Install over the real 0.4.3, in an environment that is thrown away. It is only ever run."""

import json
import os
import subprocess
import sys
import venv

import stormlog
from support import ROOT, write_job

# Written for 0.4. It reads the files of every earlier run, whichever release made them.
PROGRAM = """
    import glob, json, subprocess, sys, time
    from pathlib import Path

    import stormlog
    from stormlog.telemetry import load_telemetry_sessions, project_telemetry_events
    from stormlog.telemetry_sink import TelemetrySinkConfig

    def command(tool, *arguments):
        subprocess.run([Path(sys.executable).with_name(tool), *arguments], check=True, stdout=2)

    name = sys.argv[1]
    sink = TelemetrySinkConfig("sink")
    tracker = stormlog.CPUMemoryTracker(0.02, job_id=name, telemetry_sink_config=sink)
    tracker.start_tracking()
    with tracker.phase("load"):
        while not tracker.get_events("sample"):
            time.sleep(0.02)
    tracker.stop_tracking()
    tracker.export_events(f"{name}.json", "json")
    command("gpumemprof", *f"track --duration 0.3 --format json --output {name}-2.json".split())

    for path in glob.glob("*.json"):
        events = stormlog.load_telemetry_events(path, permissive_legacy=False)
        assert "sample" in [record.event_type for record in project_telemetry_events(events)]
    sessions = load_telemetry_sessions("sink")
    assert {session.summary.status for session in sessions} == {"completed"}
    markers = stormlog.derive_session_timeline_markers(sessions[0])
    assert "Phase: load" in [marker.label for marker in markers]
    print(json.dumps([stormlog.__version__, [session.summary.job_id for session in sessions]]))
"""


def test_a_program_and_its_files_carry_over_when_we_are_installed_over_0_4_3(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["CUDA_VISIBLE_DEVICES"] = ""

    def call(*command):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        process = subprocess.run(command, timeout=600, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    venv.create(tmp_path / "venv", symlinks=True)
    pip = sys.executable, "-m", "pip"
    install = *pip, "--python", "venv/bin/python", "install", "--no-compile"
    call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", "dist", ROOT)
    call(*install, "--no-deps", "stormlog==0.4.3", "psutil")
    write_job(tmp_path, PROGRAM)
    # The checkout makes the first files, for 0.4.3 to read.
    flags = "--interval 0.05 --job-id ours --telemetry-sink-dir sink --output ours.json -- sleep 1"
    call(sys.executable, "-m", "stormlog.tensorflow.cli", "track", *flags.split())

    def run(name):
        return json.loads(call("venv/bin/python", "job.py", name))

    assert run("old") == ["0.4.3", ["old", "ours"]]
    call(*install, *(tmp_path / "dist").glob("*.whl"))
    assert run("new") == [stormlog.__version__, ["new", "old", "ours"]]
    assert json.loads(call("venv/bin/stormlog", "analyze", "old.json", "--format", "json"))[
        "peak_bytes"
    ]
    assert not (tmp_path / "venv/bin/mlxmemprof").exists()
