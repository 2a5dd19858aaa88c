"""A job that has only inherited another's environment is not recorded with it."""

import json
import os
import subprocess
import sys

import pytest

import stormlog
from stormlog._storage.rendezvous.launch import is_another_job, scheduled_as
from support import STORMLOG, run_job, write_job

BATCH = {"SLURM_JOB_ID": "7", "ENVIRONMENT": "BATCH"}
PARTS = {"SLURM_JOB_ID_HET_GROUP_0": "7", "SLURM_JOB_ID_HET_GROUP_1": "8"}


@pytest.mark.parametrize(
    ("first", "changes", "is_another"),
    [
        (BATCH, {"SLURM_JOB_ID": "8"}, True),
        (BATCH, {"SLURM_JOB_ID": "8", "SLURM_STEP_ID": "0"}, True),
        (BATCH, {"SLURM_STEP_ID": "0", "SLURM_PROCID": "3"}, False),
        (BATCH | PARTS, {"SLURM_JOB_ID": "8", "SLURM_STEP_ID": "0"}, False),
        (BATCH | PARTS, {"SLURM_JOB_ID": "9"}, True),
        (BATCH, {"PBS_JOBID": "7.head"}, True),
        ({}, BATCH, True),
        ({}, BATCH | {"SLURM_STEP_ID": "0"}, True),
        ({}, {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}, False),
        ({"LSB_JOBID": "1"}, {"LSB_JOBID": "2"}, True),
        ({}, {"JOB_ID": "2", "SGE_O_WORKDIR": "/home"}, True),
        ({}, {"JOB_ID": "2", "RANK": "1"}, False),
    ],
)
def test_a_scheduler_s_new_id_makes_another_job(monkeypatch, first, changes, is_another):
    monkeypatch.setattr(os, "environ", dict(first))
    inherited = scheduled_as()
    os.environ.update(changes)
    assert is_another_job(inherited) == is_another


def test_each_job_has_its_own_recording_and_a_step_stays_with_its_job(tmp_path):
    source = f"""
        import json, os, subprocess, sys
        def start(*command, **variables):
            return subprocess.run(command, env=os.environ | variables).returncode
        start(sys.executable, "step.py", SLURM_STEP_ID="0")
        print(start(sys.executable, "next.py", SLURM_JOB_ID="8"))
        start({STORMLOG!r}, "run", "next.py", SLURM_JOB_ID="9")
        json.dump(dict(os.environ), open("environment.json", "w"))
    """
    write_job(tmp_path, "pass", "step.py")
    write_job(tmp_path, "raise SystemExit(3)", "next.py")
    run = run_job(tmp_path, source, env=BATCH | {"STORMLOG_JOB": "first"})
    assert run.process.stdout == "3\n"
    environment = json.loads((tmp_path / "environment.json").read_text())
    subprocess.run([sys.executable, "next.py"], cwd=tmp_path, env=environment, check=False)

    def recorded(folder):
        manifests = (json.loads(file.read_text()) for file in folder.glob("rec*/manifest.json"))
        return sorted(manifest["command"].split()[-1] for manifest in manifests)

    assert recorded(run.folder) == ["job.py", "step.py"]
    others = sorted((tmp_path / "stormlog-runs").iterdir())
    assert [folder.name for folder in others] == ["slurm-8", "slurm-9"]
    for folder in others:
        assert (recorded(folder), stormlog.analyze(folder).exit_code) == (["next.py"], 3)
