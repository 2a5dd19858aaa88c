"""`stormlog top` beside a real job, with a terminal and without."""

import asyncio
import io
import os
import subprocess
import sys

import pexpect
import pytest
from commands import cli_here

import stormlog
from stormlog._analysis.live.follow import Follower
from stormlog._cli.live.screen import Top
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB, STORMLOG, cli, wait_until, write_job

TERMINAL = os.environ | {"TERM": "xterm-256color"}
JOB = """
    import os, time, stormlog

    while not os.path.exists("start"):
        time.sleep(0.05)
    history, deadline = [], time.monotonic() + 150
    while not os.path.exists("stop") and time.monotonic() < deadline:
        history.append(b"x" * 2**20)
        stormlog.step()
        time.sleep(0.04 if len(history) < 500 else 0.5)
"""


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """What each of three followers saw of a job that began to leak after they had started."""
    folder = tmp_path_factory.mktemp("live")
    write_job(folder, JOB)
    lines = [STORMLOG, "top", "--refresh", "0.5"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": folder, "text": True}
    seen = {}
    with subprocess.Popen([STORMLOG, "run", "job.py"], **pipes):
        try:
            wait_until(lambda: list(folder.glob("stormlog-runs/*/recorder-*/samples-*")))
            screen = pexpect.spawn(STORMLOG, ["top"], cwd=folder, env=TERMINAL, timeout=150)
            screen.expect("None so far")
            with subprocess.Popen(lines, **pipes) as left:
                left.stdout.readline()
                left.stdout.close()
                seen["left"] = left.wait(60), left.stderr.read()
            plain = subprocess.Popen(lines, **pipes)
            seen["lines"] = plain.stdout.readline()
            (folder / "start").touch()
            while "Leak of" not in seen["lines"] and (line := plain.stdout.readline()):
                seen["lines"] += line
        finally:
            (folder / "start").touch()
            (folder / "stop").touch()
    seen["last"] = plain.communicate(timeout=60)[0]
    seen["code"] = plain.returncode
    screen.expect("completed in")
    screen.send("q")
    seen["screen"] = (screen.before + screen.read()).decode()
    screen.close()
    return seen | {"screen's code": screen.exitstatus}


def test_with_no_terminal_it_prints_lines_and_each_finding_as_it_appears(followed):
    assert "\x1b" not in followed["lines"] + followed["last"]
    start, _, updates = followed["lines"].partition("None so far.")
    assert "still running" in start
    assert "python" in start and "job.py" in start
    assert "| host " in updates and "| step " in updates
    assert "Leak of" in updates and "completed" not in updates


def test_the_lines_end_with_the_job_and_its_verdict(followed):
    assert followed["code"] == 0
    assert "Leak of" in followed["last"].partition("Stormlog: completed in")[2]


def test_it_stops_quietly_when_its_reader_leaves(followed):
    code, errors = followed["left"]
    assert (code, len(errors.splitlines())) == (0, 1)
    assert "reading the latest recording" in errors


def test_the_screen_shows_the_finding_and_stays_until_q(followed):
    assert "Leak of" in followed["screen"]
    assert followed["screen's code"] == 0


def screens(builder, *keys):
    """Its lines at 80x24, before the keys and after."""
    recording = builder.finish()
    app = Top(Follower([recording.path], lambda: recording, stormlog.analyze), 1)

    def screen():
        return [strip.text for strip in app.screen._compositor.render_strips()]

    async def look():
        async with app.run_test(size=(80, 24)) as pilot:
            await pilot.pause()
            before = screen()
            await pilot.press(*keys)
            await pilot.wait_for_scheduled_animations()
            return before, screen()

    return asyncio.run(look())


def test_everything_has_a_place_at_80_by_24_and_scrolls(tmp_path):
    builder = RecordingBuilder(tmp_path)
    builder.samples(Series("rss_bytes"), [(500 + step) * MIB for step in range(600)])
    for pid in range(2, 30):
        builder.samples(Series("rss_bytes"), [pid * MIB] * 60, interval_s=1, pid=pid)
        builder.samples(Series("allocated_bytes", f"gpu:{pid}"), [pid] * 60, interval_s=1, pid=pid)
    before, after = screens(builder, "tab", "end")
    assert (len(before), {len(line) for line in before}) == (24, {80})
    starts = [line.split()[0] for line in before if line.strip()]
    assert {"Stormlog:", "Device", "gpu:29", "Process", "Findings", "HIGH", "q"} <= set(starts)
    assert "host" not in starts
    starts = [line.split()[0] for line in after if line.strip()]
    assert starts[2] == "Device"
    assert starts[: starts.index("Process")][-4:] == ["gpu:4", "gpu:3", "gpu:2", "host"]


def test_the_tables_take_the_room_that_is_left_in_ascii_if_need_be(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="latin-1"))
    builder = RecordingBuilder(tmp_path)
    for pid in range(1, 9):
        builder.samples(Series("allocated_bytes", f"gpu:{pid}"), [MIB] * 9, pid=pid)
    shown, _ = screens(builder)
    assert sum(line.startswith("gpu:") for line in shown) == 8
    assert sum("####" in line for line in shown) == 16
    assert "".join(shown).isascii()


def test_another_tools_file_is_shown_once_and_in_ascii_where_that_is_all_there_is(tmp_path):
    rows = (f"2026/01/01 00:00:{s:02}.000, 0, {100 * s} MiB, 8192 MiB\n" for s in range(1, 11))
    log = "timestamp, index, memory.used [MiB], memory.total [MiB]\n" + "".join(rows)
    result = cli("top", "-", cwd=tmp_path, input=log, env={"PYTHONIOENCODING": "ascii"})
    (row,) = [line for line in result.stdout.splitlines() if "(whole device)" in line]
    assert result.returncode == 0
    assert "1,000.0 MiB" in row and "12%" in row and row.endswith("#")


def test_a_terminal_without_textual_gets_the_install_command(tmp_path):
    hidden = "import sys; sys.modules['textual'] = None; from stormlog.__main__ import main; main()"
    with pexpect.spawn(sys.executable, ["-c", hidden, "top", "."], env=TERMINAL) as terminal:
        said = terminal.read().decode()
    assert terminal.exitstatus == 2
    assert 'pip install ".[top]"' in said


@pytest.mark.parametrize("refresh", ["0", "nan"])
def test_a_refresh_that_cannot_be_kept_is_refused(tmp_path, refresh):
    result = cli_here("top", ".", "--refresh", refresh, cwd=tmp_path)
    assert (result.returncode, "--refresh takes" in result.stderr) == (2, True)
