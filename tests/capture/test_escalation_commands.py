"""The forecast, `inspect`, `--accept` and standing down, as users meet them."""

import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import stormlog
from stormlog._cli import build_app
from stormlog._model.observations import Search
from stormlog.plugin import Buffer, Contents, Inspector, hookimpl
from stormlog.testing import FakeDevice, registered
from support import MIB, ROOT, STORMLOG, cli, run_job, wait_until, write_job

pytestmark = pytest.mark.usefixtures("without_the_other_tests")

# It leaks until `until` is true, so that a slow machine only takes longer.
LEAKING = """
    import glob, resource, time
    import numpy as np
    import stormlog
    from stormlog._capture.recorder import active

    def recorded(text):
        return any(text in open(path).read() for path in glob.glob("recording/*/events-*"))

    def lines_found():
        search = active[0]._escalator._follower._searches.get("host")
        return sum(bool(gain.location) for gain in search.gains) if search else 0

    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + {room_mib} * 2**20,) * 2)
    images, labels = [], []
    for step in range({most_steps}):
        images.append(np.ones({kib} * 1024, "u1"))
        labels.append(np.ones({kib} * 512, "u1"))
        stormlog.step()
        time.sleep(0.02)
        # A growth is noticed only after so many samples.
        while active[0].sampler._samples_taken < step // 8:
            time.sleep(0.02)
        if step > 180 and step % 10 == 0 and {until}:
            break
"""
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    until = """recorded('"forecast"') and lines_found() >= 2"""
    source = LEAKING.format(room_mib=2048, most_steps=1500, kib=512, until=until)
    return run_job(tmp_path_factory.mktemp("leaking"), source)


@needs_proc
def test_each_of_two_holders_gets_its_finding_and_its_line(leaking):
    assert [(f["holder"], f["location"]["line"]) for f in leaking.alarms] == [
        ("images", leaking.line_of("images.append")),
        ("labels", leaking.line_of("labels.append")),
    ]
    per_step = [alarm["evidence"]["bytes_per_step"] for alarm in leaking.alarms]
    assert per_step == pytest.approx([MIB / 2, MIB / 4], rel=0.15)


@needs_proc
def test_one_forecast_names_the_limit_that_binds(leaking):
    (warning,) = [line for line in leaking.process.stderr.splitlines() if "at this rate" in line]
    step = re.fullmatch(r".*\(ulimit -v\) is full in about .*, near step ([\d,]+)\.", warning)[1]
    # Our own threads take some of the address space too.
    assert 2048 / 0.75 * 0.7 < int(step.replace(",", "")) < 2048 / 0.75 * 1.2


@needs_proc
@pytest.mark.parametrize(
    ("accepted", "exit_code"),
    [
        ([], 1),
        (["images"], 1),
        (["images", "holder=lab*"], 0),
        (["kind=leak"], 0),
        (["container"], 0),
        (["kind=images", "image"], 1),
    ],
)
def test_only_growth_that_was_not_accepted_fails(leaking, accepted, exit_code):
    options = [word for pattern in accepted for word in ("--accept", pattern)]
    command = ["analyze", str(leaking.folder), "--fail-on", "medium", *options]
    result = CliRunner().invoke(build_app(["analyze"]), command, catch_exceptions=False)
    assert result.exit_code == exit_code


@needs_proc
def test_a_rule_for_an_unknown_field_is_refused(leaking):
    result = cli("analyze", leaking.folder, "--accept", "colour=red", cwd=leaking.folder)
    assert result.returncode == 2


@needs_proc
def test_an_accepted_finding_stays_in_the_report(leaking, monkeypatch):
    monkeypatch.setenv("STORMLOG_ACCEPT", "other;images")
    leaks = [f for f in stormlog.analyze(leaking.folder).findings if f.kind == "leak"]
    assert [(f.holder, f.accepted, f.severity == "info") for f in leaks] == [
        ("labels", False, False),
        ("images", True, True),
    ]


@needs_proc
def test_near_the_limit_it_stands_down_and_gives_no_guess(tmp_path):
    source = LEAKING.format(room_mib=60, most_steps=220, kib=128, until="recorded('too little')")
    # Each new thread would otherwise reserve an arena of its own.
    (leak,) = run_job(tmp_path, source, env={"MALLOC_ARENA_MAX": "1"}).alarms
    assert (leak["cause"], leak["holder"]) == ("unknown", None)
    assert "too little was left of the address space" in leak["why"]


@needs_proc
def test_switched_off_it_takes_no_census(tmp_path):
    source = LEAKING.format(room_mib=2048, most_steps=180, kib=512, until=True)
    run = run_job(tmp_path, source, "--disable", "escalation")
    assert [(leak["cause"], leak["holder"]) for leak in run.alarms] == [("unknown", None)]
    assert run.report["at_peak"] == []


WAITING = """
    import sys, tracing; exec(tracing.waiting)
    import numpy as np

    def main():
        table = {"\\x1b[31mrows": traced(np.ones(96 * 2**20, "u1"))}
        print("ready", flush=True)
        sys.stdin.read()

    main()
"""


def test_a_running_job_says_what_fills_it_and_its_peak_is_explained(tmp_path):
    write_job(tmp_path, WAITING)
    command = [STORMLOG, "run", "-o", "recording", "job.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes) as watcher:
        assert watcher.stdout.readline() == "ready\n"
        # With no leak and no request.
        wait_until(lambda: stormlog.analyze(tmp_path / "recording").at_peak)
        as_text = cli("inspect", watcher.pid, cwd=tmp_path).stdout
        as_json = cli("inspect", watcher.pid, "--format", "json", cwd=tmp_path).stdout
        summary = watcher.communicate()[1]
    ((host,),) = [process["devices"] for process in json.loads(as_json)]
    assert host["roles"] == {"other": 96 * MIB}
    assert host["holders"][0]["name"] == "table in main()"
    assert re.search(r"96\.0 MiB +table in main\(\)", as_text)
    assert re.search(r"other arrays +job.py:5 .*\n +held by table in main\(\)", summary)


def test_a_process_that_is_not_recorded_gets_a_clear_error(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        result = cli("inspect", process.pid, cwd=tmp_path)
        process.communicate(b"\n")
    assert result.returncode == 2
    assert "must run under `stormlog run`" in result.stderr


class Trainer:
    def __init__(self):
        self.cache, self.batch = [np.ones(200 * MIB, "u1")], np.ones(100 * MIB, "u1")


def test_inspect_needs_no_recording_and_splits_an_object_into_its_parts():
    trainer = Trainer()
    inventory = stormlog.inspect()
    first, second = inventory.devices[-1].holders[:2]
    assert (first.name.split()[0], first.array_bytes) == ("trainer.cache", trainer.cache[0].nbytes)
    assert second.name.split()[0] == "trainer.batch"
    assert re.search(r"200\.0 MiB +trainer\.cache", str(inventory))


class Block:
    pass


class Blocks(Inspector):
    """A made-up accelerator's arrays, of 1 GiB each."""

    def reader(self, cls):
        return self.read if cls is Block else None

    def read(self, block):
        return Contents(buffers=[Buffer(device="fake:0", address=id(block), size_bytes=2**30)])

    @hookimpl
    def stormlog_inspectors(self):
        return [self]


def test_a_leak_on_an_accelerator_gets_its_holder_and_forecast(tmp_path, capfd):
    device, blocks = FakeDevice(capacity_bytes=9000 * 2**30), []

    def leak():
        for _ in range(20):
            blocks.append(Block())
            device.allocate(2**30)
            time.sleep(0.02)
        found = [f for f in stormlog.analyze(run.path).findings if f.device == "fake:0"]
        return found and found[0].location and "forecast" in found[0].evidence and found[0]

    with registered(device), registered(Blocks(), "blocks"), stormlog.record(tmp_path / "r") as run:
        finding = wait_until(leak)
    assert finding.holder.startswith("blocks in ")
    assert finding.location.source == "blocks.append(Block())"
    assert "at this rate fake:0 is full in about" in capfd.readouterr().err


def test_an_inspector_that_raises_is_named_and_the_rest_is_counted():
    broken, things = Blocks(), [Block(), np.ones(64 * MIB, "u1")]
    broken.read = lambda block: 1 / 0
    with registered(broken, "blocks"):
        inventory = stormlog.inspect()
    assert "Plugin blocks failed on some objects: ZeroDivisionError" in inventory.notes[0]
    assert inventory.devices[-1].holders[0].array_bytes == things[1].nbytes


def test_a_recording_does_not_say_that_such_an_inspector_was_set_aside(tmp_path):
    broken, things = Blocks(), [Block()]
    broken.read = lambda block: 1 / 0
    with registered(broken, "blocks"), stormlog.record(tmp_path / "r") as run:

        def notes_after_a_new_high():
            things.append(np.ones(64 * MIB, "u1") if len(things) < 4 else None)
            return [note for note in stormlog.analyze(run.path).notes if "blocks" in note]

        wait_until(lambda: stormlog.load(run.path).timeline("rss_bytes"))
        (note,) = wait_until(notes_after_a_new_high)
    assert note.startswith("Plugin blocks failed on some objects: ZeroDivisionError")


@pytest.mark.parametrize("parts", [1, 3])
def test_a_peak_is_counted_again_until_a_library_has_handed_over_its_array(tmp_path, parts):
    library = tmp_path / "site-packages"
    library.mkdir()
    loader = """
        import numpy as np

        def load(parts, wait):
            array = np.empty((parts, 180 * 2**20 // parts), np.uint8)
            for index in range(parts):
                array[index] = 1
                wait()
            return array
    """
    write_job(library, loader, "loader.py")
    source = f"""
        import sys, threading
        sys.path.append({str(library)!r})
        import loader
        from stormlog._capture.recorder import active

        # The job and the censuses take turns.
        escalator, moved, seen = active[0]._escalator, *map(threading.Semaphore, (0, 0))
        store = escalator._store_high
        escalator._store_high = lambda *found: (store(*found), seen.release(), moved.acquire())

        def wait():
            assert seen.acquire(timeout=100)

        def next_turn():
            moved.release()
            wait()

        turns = iter([wait, *[next_turn] * {parts}])
        table = loader.load({parts}, lambda: next(turns)())
        next(turns)()
        moved.release(10)
    """
    (peak,) = run_job(tmp_path, source).report["at_peak"]
    assert peak["contents"]["holders"][0]["name"] == "table"


def test_a_leak_is_searched_though_modules_come_and_go_at_every_step(tmp_path):
    source = """
        import glob, sys, time
        import numpy as np

        def is_named():
            return any('"gains":[{' in open(path).read() for path in glob.glob("*/*/events-*"))

        kept = []
        for step in range(3000):
            kept.append(np.ones(2**18, "u1"))
            sys.modules[f"made_{step % 50}"] = sys
            if step % 50 == 49:
                for number in range(50):
                    del sys.modules[f"made_{number}"]
                if is_named():
                    break
            time.sleep(0.013)
    """
    searches = run_job(tmp_path, source).recording.events(Search)
    assert "kept" in [gain.holder.name for search in searches for gain in search.gains]


def test_a_leak_does_not_wait_for_a_wide_census_of_the_start_up(tmp_path):
    source = """
        import ctypes, time
        import numpy as np
        import stormlog
        from stormlog._census.census import Surveyor

        take, is_wide_begun = Surveyor.take, []

        def endless_if_wide(surveyor, rest, *clues, is_wide=False, **options):
            while is_wide:
                is_wide_begun[:] = [True]
                rest(0.05)
            return take(surveyor, rest, *clues, **options)

        def paced(mib_per_s, until):
            started, count = time.monotonic(), 0
            while not until(count):
                assert count < 2000
                count += 1
                yield
                time.sleep(max(started + count / mib_per_s - time.monotonic(), 0))

        def is_named(count):
            return count % 25 == 0 and any(f.holder for f in stormlog.analyze("recording").findings)

        Surveyor.take, kept = endless_if_wide, []
        is_named(0)
        for _ in paced(5, lambda count: is_wide_begun):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(np.ones(2**20, "u1")))
        for _ in paced(25, is_named):
            kept.append(np.ones(2**20, "u1"))
    """
    assert run_job(tmp_path, source).alarms[0]["holder"] == "kept"
