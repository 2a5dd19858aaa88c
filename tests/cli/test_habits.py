import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

import stormlog
from stormlog._cli import _COMMANDS
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB, STORMLOG, cli

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|4[0-8]|9[0-7])(?:;\d+)*m")
# Unbuffered output would hide what happens at the last flush.
PLAIN = {n: v for n, v in os.environ.items() if n not in ("PYTHONUNBUFFERED", "NO_COLOR")}
TERMINAL = PLAIN | {"TERM": "xterm-256color"}


def record(folder, levels_mib):
    levels = [level * MIB for level in levels_mib]
    return RecordingBuilder(folder).samples(Series("rss_bytes"), levels).finish().path


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    record(folder / "steady", [500] * 1200)
    record(folder / "leaking", range(500, 1700))
    return folder


def test_the_help_lists_every_command_and_the_version_is_printed(command):
    code, output, _ = command("--help")
    assert code == 0
    assert [name for name in _COMMANDS if not re.search(rf"\b{name} +\S*[A-Z]", output)] == []
    assert command("--version")[:2] == (0, f"stormlog {stormlog.__version__}\n")


def test_run_loads_no_other_command_and_no_parser_for_a_file_that_is_not_for_us(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]\n")
    probe = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    probe += "from stormlog.__main__ import main; main()"
    arguments = [sys.executable, "-c", probe, "run", "absent.py"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "absent.py does not exist" in result.stderr
    commands = {f"stormlog._cli.{module}" for module in _COMMANDS.values()}
    heavy = {"tomllib", "tomli", "numpy"}
    assert set(result.stdout.split()) & (commands | heavy) == {"stormlog._cli.run"}


def test_path_defaults_to_the_recording_that_started_last(command, tmp_path):
    code, _, error = command("analyze")
    assert code == 2
    assert "no recording in ./stormlog-runs" in error
    record(tmp_path / "stormlog-runs/b", [1])
    record(tmp_path / "stormlog-runs/a", [2])
    (tmp_path / "stormlog-runs/notes").mkdir()
    code, output, error = command("analyze", "--format", "json")
    assert (code, json.loads(output)["peak_bytes"]) == (0, 2 * MIB)
    assert error == f"stormlog: reading the latest recording, {Path('stormlog-runs/a')}\n"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("stormlog analyze leaking --format json", 0),
        ("stormlog analyze leaking --fail-on high", 1),
        ("stormlog diff steady leaking --max-increase 10%", 1),
        ("stormlog export leaking --to csv -o /dev/stdout", 0),
        ("gpumemprof --help", 0),
    ],
)
def test_a_closed_pipe_is_quiet_and_changes_no_exit_code(recordings, line, code):
    program, *arguments = line.split()
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        result = subprocess.run(
            [Path(STORMLOG).with_name(program), *arguments],
            cwd=recordings,
            env=PLAIN,
            stdout=pipe,
            stderr=subprocess.PIPE,
            check=False,
        )
    assert (result.returncode, result.stderr) == (code, b"")


def test_a_terminal_gets_colour_unless_no_color_is_set(recordings):
    def shown(**variables):
        line = f"{STORMLOG} analyze leaking"
        return pexpect.run(line, cwd=recordings, env=TERMINAL | variables, timeout=120).decode()

    assert COLOUR.search(shown())
    assert "Leak of" in (plain := shown(NO_COLOR="1"))
    assert not COLOUR.search(plain)


def test_long_work_shows_progress_on_the_terminal_and_not_in_the_result(tmp_path):
    os.mkfifo(tmp_path / "slow.log")
    line = f"{STORMLOG} analyze - --format json < slow.log > result.json"
    with pexpect.spawn("sh", ["-c", line], cwd=tmp_path, env=TERMINAL, timeout=120) as terminal:
        with open(tmp_path / "slow.log", "w") as log:
            terminal.expect("Reading -")
            log.write("timestamp, index, memory.used [MiB]\n2026/01/01 00:00:00.000, 0, 5 MiB\n")
        terminal.expect(pexpect.EOF)
    assert json.loads((tmp_path / "result.json").read_text())["peak_bytes"] == 5 * MIB


def test_bash_completes_commands_options_and_choices(tmp_path):
    script = """
        eval "$(stormlog --show-completion)"
        function=$(complete -p stormlog | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for line in "an" "analyze --fa" "analyze --fail-on hi" "runs pr"; do
            COMP_WORDS=(stormlog $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $function stormlog; echo "${COMPREPLY[@]}"
        done
    """
    path = os.pathsep.join([str(Path(STORMLOG).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-c", script],
        cwd=tmp_path,
        env=PLAIN | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.stdout.split(), result.stderr) == (["analyze", "--fail-on", "high", "prune"], "")


def test_an_error_keeps_its_exit_code_when_nobody_reads_it(tmp_path):
    assert "No such file" in cli("analyze", "absent", cwd=tmp_path).stderr
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert subprocess.call([STORMLOG, "analyze", "absent"], cwd=tmp_path, stderr=pipe) == 2
