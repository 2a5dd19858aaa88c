"""`stormlog fit`. Most tests give it a plugin's framework, which starts at once."""

import json
import sys

import pexpect
import pytest
from commands import cli_here

from stormlog import StormlogError
from stormlog._base.sizes import parse_size
from support import MIB, STORMLOG, cli, write_job

PLUGIN = """
    from stormlog.plugin import Estimate, Estimator, hookimpl

    def estimate(function):
        parts = function()
        return Estimate(peak_bytes=sum(parts.values()), backend="an abacus", categories=parts)

    @hookimpl
    def stormlog_estimators():
        return [Estimator(name="abacus", packages=["abacus"], estimate=estimate)]
"""
JOB = """
    import os
    import abacus

    def step(batch_size, width=1000):
        print("from Python")
        os.write(1, b"from native code\\n")
        return {"weights": 50_000, "rows": batch_size * width}

    def needy(batch_size, width):
        return step(batch_size, width)

    def deaf(batch_size):
        return {"weights": 1}

    def broken(batch_size):
        raise ValueError("no \\x1b[31mbeads")

    def fussy(batch_size):
        assert batch_size < 3
        return step(batch_size)

    if __name__ == "__main__":
        raise SystemExit("run as a script")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    (record := folder / "abacus-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[stormlog]\nabacus = abacus\n")
    write_job(folder, PLUGIN, "abacus.py")
    write_job(folder, JOB)
    write_job(folder, "import missing_package", "unloadable.py")
    write_job(folder, "def step(batch_size:", "torn.py")
    write_job(folder, "def step(batch_size):\n    import torch, keras", "both.py")
    return folder


@pytest.fixture
def fit(folder):
    return lambda *arguments: cli("fit", *arguments, cwd=folder, env={"PYTHONPATH": str(folder)})


def test_it_prints_the_largest_value_and_a_table_and_keeps_the_jobs_output_apart(fit):
    result = fit("job.py:step", "--memory", "1 MB", "--vary", "batch_size")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("batch_size=950 is the largest that fits in 976.6 KiB.\n")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["950", "976.6", "KiB", "100.0%", "fits"] in rows
    assert ["951", "977.5", "KiB", "100.1%", "too", "large"] in rows
    assert "from" not in result.stdout
    assert {"from Python", "from native code", "batch_size=950: 976.6 KiB"} <= {
        *result.stderr.splitlines()
    }


def test_it_varies_any_parameter_in_steps_and_prints_json(fit):
    options = "--vary", "width", "--set", "batch_size=10", "--step", "64", "--format", "json"
    result = json.loads(fit("job.py:step", "--memory", "100kB", *options).stdout)
    assert (result["parameter"], result["memory_bytes"]) == ("width", 100_000)
    assert result["largest"] == 4992
    assert result["trials"][-1] == {
        "value": 5056,
        "peak_bytes": 100_560,
        "fits": False,
        "error": None,
    }
    assert result["estimate"]["categories"] == {"weights": 50_000, "rows": 49_920}


def test_if_nothing_fits_it_says_what_dominates(fit):
    result = fit("job.py:step", "--memory", "10KiB")
    assert result.returncode == 1
    assert "Even batch_size=1 does not fit" in result.stdout
    assert "The largest part is weights, at 48.8 KiB" in result.stdout


def test_a_parameter_with_no_effect_is_pointed_out(fit):
    assert "does not change with batch_size" in fit("job.py:deaf", "--memory", "1G").stdout


def test_a_value_is_not_called_the_largest_if_the_next_only_fails(fit):
    result = fit("job.py:fussy", "--memory", "1G")
    assert result.stdout.startswith("batch_size=2 fits in 1.0 GiB, and the job fails at 3,")


def test_a_terminal_shows_progress(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("TERM", "xterm")
    arguments = ["fit", "job.py:step", "--memory", "1MB"]
    with pexpect.spawn(STORMLOG, arguments, cwd=folder, timeout=60) as terminal:
        terminal.expect("Estimating batch_size=")
        terminal.expect("950 is the largest")


@pytest.fixture
def fit_here(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)
    yield lambda *arguments: cli_here("fit", *arguments, cwd=folder)
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", None)).startswith(str(folder)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["job.py:step", "--memory", "24 bananas"], "'24 bananas' is not a size"),
        (["job.py:step", "--vary", "batch"], "no parameter batch. It takes batch_size, width"),
        (["job.py:step", "--set", "width"], "NAME=VALUE"),
        (["job.py:step", "--framework", "slate"], "no framework slate. Choose from abacus"),
        (["job.py:needy"], "Add --set width=VALUE"),
        (["job.py:stpe"], "no function stpe. It has step"),
        (["job.py:broken"], "job.py:16 (`raise ValueError"),
        (["job.py"], "is not FILE.py:FUNCTION"),
        (["absent.py:step"], "no file absent.py"),
        (["unloadable.py:step"], "No module named 'missing_package'"),
        (["torn.py:step"], "SyntaxError"),
        (["both.py:step"], "Add --framework with one of tensorflow, torch"),
    ],
)
def test_bad_input_is_explained(fit_here, arguments, words):
    result = fit_here("--memory", "1GiB", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    assert "\x1b" not in result.stderr


def test_a_pytorch_job_is_found_through_its_imports_and_may_refuse_a_batch_of_one(tmp_path):
    write_job(tmp_path, "from torch import empty, nn", "parts.py")
    source = """
        from parts import empty, nn

        def step(batch_size):
            nn.BatchNorm1d(1)(empty(batch_size, 1))
            return lambda: empty(batch_size, 2**18, device="cuda")
    """
    write_job(tmp_path, source)
    result = cli("fit", "job.py:step", "--memory", "24GiB", "--format", "json", cwd=tmp_path)
    found = json.loads(result.stdout)
    assert found["largest"] == 24 * 1024
    assert "job.py:4" in found["trials"][0]["error"]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *[("24GiB", 24 * 2**30), ("500 MB", 500_000_000), (" 1.5 gib ", 1536 * MIB)],
        *[("80G", 80 * 2**30), ("512Mi", 512 * MIB), ("4096", 4096), ("10 bytes", 10)],
    ],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "GiB", "0", "-1GiB", "nan", "1e9", "1,5GB", "2 GiBs", "0.1"])
def test_bad_sizes(text):
    with pytest.raises(StormlogError, match="is not a size"):
        parse_size(text)
