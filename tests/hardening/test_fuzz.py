"""The fuzzer's seeded form. tests/fuzz/__main__.py says how to run the one that atheris guides."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from fuzz import seeds, targets

import stormlog
from support import LONG, ROOT


def test_no_damaged_input_crashes_hangs_or_exhausts_memory(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "fuzz", "--rounds", "2500" if LONG else "25"],
        cwd=ROOT / "tests",
        env={**os.environ, "TMPDIR": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    # Inputs that are all refused at the first byte would show nothing.
    accepted = re.findall(r"^\S+: (\d+) accepted", result.stdout, re.MULTILINE)
    assert len(accepted) == 11
    assert "0" not in accepted


@pytest.mark.parametrize(
    "event",
    [
        {"kind": "failure", "chain": []},
        {"kind": "phase", "path": [], "count": 1, "duration_s": 1, "peaks": []},
        {"kind": "phase", "path": ["train"], "count": "many", "duration_s": 1, "peaks": []},
        {"kind": "dropped", "count": 10**400},
        {"kind": "closed", "time_s": 1e300},
    ],
    ids=lambda event: event["kind"],
)
def test_an_event_that_makes_no_sense_is_skipped_and_the_rest_stands(tmp_path, event):
    folder = shutil.copytree(seeds.FORMAT_1 / "leak", tmp_path / "leak")
    with next(folder.glob("recorder-*/events-000003.jsonl")).open("a") as file:
        print(json.dumps({"time_s": 1} | event), file=file)
    report, clean = stormlog.analyze(folder), stormlog.analyze(seeds.FORMAT_1 / "leak")
    assert (report.findings, report.phases) == (clean.findings, clean.phases)
    assert report.notes[-1] == "Skipped 1 incomplete or damaged record."


def test_a_compilation_with_only_some_of_its_figures_is_ranked_among_the_others(tmp_path):
    folder = shutil.copytree(seeds.FORMAT_1 / "leak", tmp_path / "leak")
    event = {"kind": "compilation", "time_s": 1, "subject": "partly", "temp_bytes": 8}
    with next(folder.glob("recorder-*/events-000003.jsonl")).open("a") as file:
        for output_bytes in (None, 4, None):
            print(json.dumps(event | {"output_bytes": output_bytes}), file=file)
    (use,) = [use for use in stormlog.analyze(folder).programs if use.name == "partly"]
    assert (use.compilations, use.temp_bytes, use.output_bytes) == (3, 8, 4)


def test_a_session_whose_rank_is_a_list_is_passed_over():
    assert targets.as_folder(seeds.folders_of_0_4()[1].replace(b'"rank": 0}', b'"rank": []}'))
