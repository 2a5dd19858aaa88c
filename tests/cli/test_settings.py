import json
import os
import sys

import pytest

import stormlog
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB, cli, write_job

GATE = '[project]\nname = "model"\n\n[tool.stormlog]\nfail-on = "high"  # größe\n'


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    levels = [(500 + step) * MIB for step in range(1200)]
    builder = RecordingBuilder(tmp_path_factory.mktemp("leaking"))
    return builder.samples(Series("rss_bytes"), levels).finish().path


@pytest.fixture
def project(tmp_path):
    return tmp_path / "pyproject.toml"


def test_a_flag_beats_the_environment_which_beats_the_file(command, project, leaking):
    assert command("analyze", leaking)[0] == 0
    project.write_text(GATE, encoding="utf-8")
    assert command("analyze", leaking)[0] == 1
    os.environ["STORMLOG_FAIL_ON"] = "critical"
    assert command("analyze", leaking)[0] == 0
    assert command("analyze", leaking, "--fail-on", "low")[0] == 1


def test_the_variables_that_add_to_a_flag_still_do_and_replace_the_file(command, project, leaking):
    project.write_text(GATE + 'accept = ["leak"]', encoding="utf-8")
    assert command("analyze", leaking)[0] == 0
    assert command("analyze", leaking, "--accept", "oom")[0] == 1
    os.environ["STORMLOG_ACCEPT"] = "oom"
    assert command("analyze", leaking)[0] == 1
    os.environ["STORMLOG_ACCEPT"] = "leak"
    assert command("analyze", leaking, "--accept", "oom")[0] == 0


def test_only_the_nearest_file_counts(command, project, leaking, tmp_path, monkeypatch):
    project.write_text(GATE, encoding="utf-8")
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    assert command("analyze", leaking)[0] == 1
    (tmp_path / "a/pyproject.toml").write_text("")
    assert command("analyze", leaking)[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_is_read(command, project, leaking, encoding):
    project.write_bytes(GATE.replace("\n", "\r\n").replace("-on", "_on").encode(encoding))
    assert command("analyze", leaking)[0] == 1


def test_settings_reach_subcommands_and_commands_with_no_such_flag(command, project):
    project.write_text('[tool.stormlog]\nformat = "json"\ndisable = "phases"')
    assert json.loads(command("runs")[1]) == []
    states = {row["name"]: row["state"] for row in json.loads(command("plugins")[1])}
    assert (states["phases"], states["leak"]) == ("idle", "ready")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("intervall = 1", "no setting 'intervall'"),
        ('interval = "fast"', "not a number"),
        ("interval = 0", "0.001"),
        ("interval = true", "not true"),
        ('max-disk = "12 parsecs"', "not a size"),
        ("max_disk = 10", "at least 1 MB"),
        ('disable = ["trch"]', "disable 'trch'"),
        ('accept = [{holder = "x"}]', "one word"),
        ('accept = "size=3"', "the fields are"),
        ("prometheus = 70000", "Cannot listen on '70000'"),
        ('prometheus-textfile = "a.txt"', ".prom"),
    ],
)
def test_a_bad_setting_names_its_file_key_and_cause(command, project, tmp_path, line, cause):
    project.write_text(f"[tool.stormlog]\n{line}\n")
    code, _, error = command("run", "--", sys.executable, "-c", "")
    assert code == 2
    assert all(part in error for part in (str(project), line.split()[0], cause)), error
    assert not (tmp_path / "stormlog-runs").exists()


def test_a_bad_value_does_not_stand_in_the_way_of_the_help(command, project):
    project.write_text('[tool.stormlog]\ninterval = "fast"')
    code, output, _ = command("run", "--help")
    assert (code, "--interval" in output, "<function" in output) == (0, True, False)


def test_a_bad_variable_is_named_unless_a_flag_overrides_it(command, leaking):
    os.environ["STORMLOG_MAX_INCREASE"] = "lots"
    code, _, error = command("diff", leaking, leaking)
    assert code == 2
    assert "STORMLOG_MAX_INCREASE: 'lots'" in error
    assert command("diff", leaking, leaking, "--max-increase", "500 MB")[0] == 0


@pytest.mark.parametrize(
    "content",
    [
        b"[project\nname =",
        b'[project]\ndependencies = ["stormlog-core"\nx = 1',
        b"[tool.stormlog-extras]\n???",
        b"# [tool.stormlog]\n???",
        b'tool = "stormlog"',
        b"\xff\x00\xfe\x01\x02",
    ],
)
def test_a_broken_file_that_is_not_for_us_is_ignored(command, project, content):
    project.write_bytes(content)
    assert command("runs")[::2] == (0, "")


def test_a_broken_file_with_our_table_is_not_ignored(command, project):
    project.write_text("[tool.stormlog]\nfail-on = high\n")
    code, _, error = command("runs")
    assert code == 2
    assert str(project) in error
    assert "line 2" in error


def test_run_takes_its_settings_and_keeps_them_out_of_the_job(project, tmp_path):
    project.write_text(
        '[tool.stormlog]\ninterval = 0.25\ndisable = ["numpy"]\nprometheus-textfile = "job.prom"'
    )
    (below := tmp_path / "src").mkdir()
    write_job(below, "import os; print([n for n in os.environ if n.startswith('STORMLOG_')])")
    result = cli("run", "-o", "recording", "job.py", cwd=below)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr
    sources = stormlog.load(below / "recording")._sources
    assert {source.manifest.interval_s for source in sources} == {0.25}
    assert "stormlog_job_exit_code" in (tmp_path / "job.prom").read_text()
