"""Our readers and our analysis, on what answers.py has saved of each machine in `machines/`."""

import json
from pathlib import Path

import pytest
import simulated_gpu
from gpu import answers

import stormlog
from support import MIB

MACHINES = Path(__file__).with_name("machines")
SAVED = sorted(path.parent for path in MACHINES.glob("*/*/figures.json"))


def name_of(path):
    return path.relative_to(MACHINES).as_posix() if path else "simulated"


@pytest.fixture(scope="module", params=[None, *SAVED], ids=name_of)
def job(request, tmp_path_factory):
    """The folder of a job that filled its GPU, and the framework's own figures."""
    if not (folder := request.param):
        folder = tmp_path_factory.mktemp("answers")
        answers.save_job("torch-expandable", folder, simulated_gpu.environment(folder))
    return folder, json.loads((folder / "figures.json").read_text())


def test_the_recording_has_the_frameworks_peak_and_the_drivers_total(job):
    folder, own = job
    report = stormlog.analyze(folder / "recording")
    assert (report.status, report.peak_bytes) == ("oom", own["peak_bytes"])
    assert report.ledger[0].total_bytes == own["driver"]["memory"]["total"]
    assert not [note for note in report.notes if "failed" in note or "as Stormlog expects" in note]
    assert own.get("lock_is_found") is not False


def test_the_verdict_is_a_full_device_and_names_the_list(job):
    oom = stormlog.analyze(job[0] / "recording").findings[0]
    assert (oom.kind, oom.device, oom.holder) == ("oom", "cuda:0", "kept")
    assert oom.cause in ("live_tensors", "process_cap")


def test_the_log_alone_gives_the_request(job):
    oom = stormlog.analyze(job[0] / "job.log").findings[0]
    assert oom.evidence["requested_bytes"] == pytest.approx(4096 * MIB, rel=0.01)


@pytest.mark.parametrize("path", sorted(MACHINES.glob("*/nvidia-smi.*")), ids=name_of)
def test_nvidia_smis_output_gives_the_drivers_total(path):
    total = json.loads(path.with_name("machine.json").read_text())["driver"]["memory"]["total"]
    assert total // MIB in {use.capacity_bytes // MIB for use in stormlog.analyze(path).devices}
