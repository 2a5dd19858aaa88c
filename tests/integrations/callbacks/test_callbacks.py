"""Each callback in its real library, judged by the files that the library's loggers write."""

import csv
import functools
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from tensorboard.compat.proto.event_pb2 import Event

import stormlog
from support import ROOT

PEAK, USED = "memory/host_peak_mib", "memory/host_used_mib"
JOBS = {
    "lightning": ("with_lightning.py", {}),
    "transformers": ("with_transformers.py", {}),
    "keras": ("with_keras.py", {"KERAS_BACKEND": "tensorflow"}),
    "keras on jax": ("with_keras.py", {"KERAS_BACKEND": "jax"}),
}


@attrs.frozen
class Job:
    folder: Path
    errors: str
    facts: dict

    def phases(self, recording):
        report = stormlog.analyze(self.folder / recording)
        return {"/".join(use.path): use.count for use in report.phases}

    def rows(self, file):
        with (self.folder / file).open() as lines:
            return list(csv.DictReader(lines))

    def column(self, file, name, index="step"):
        return {int(row[index]): float(row[name]) for row in self.rows(file) if row[name]}

    def scalars(self, folder, tag):
        """By step, from TensorBoard's event files."""
        found = {}
        for file in (self.folder / folder).rglob("events.out.tfevents.*"):
            data = file.read_bytes()
            while data:
                (length,) = struct.unpack_from("<Q", data)
                event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
                for value in (value for value in event.summary.value if value.tag == tag):
                    packed = value.tensor.tensor_content
                    (number,) = struct.unpack("<f", packed) if packed else (value.simple_value,)
                    found[event.step] = round(number, 1)
        return dict(sorted(found.items()))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def run(name):
        (script, variables), folder = JOBS[name], tmp_path_factory.mktemp("trainer")
        variables = {"PYTHONPATH": str(ROOT / "tests"), "KERAS_HOME": str(folder), **variables}
        process = subprocess.run(
            [sys.executable, Path(__file__).with_name("jobs") / script],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert process.returncode == 0, process.stderr
        return Job(folder, process.stderr, json.loads((folder / "facts.json").read_text()))

    return run


def assert_shows_the_spike(peaks, used, before, after):
    """The job took 200 MiB for a moment between these two steps."""
    assert peaks[after] >= used[before] + 190
    assert peaks[before] < used[before] + 150
    assert used[after] < used[before] + 100


def test_lightning_logs_to_every_logger_at_its_own_steps(job):
    job = job("lightning")
    peaks, used = (job.column("logs/metrics.csv", name) for name in (PEAK, USED))
    assert list(peaks) == list(job.column("logs/metrics.csv", "loss")) == [1, 3, 5, 7]
    assert job.scalars("logs", PEAK) == peaks
    assert_shows_the_spike(peaks, used, 3, 5)


def test_lightning_logs_under_its_old_name(job):
    assert list(job("lightning").scalars("old-name", PEAK)) == [1, 3, 5, 7]


def test_transformers_logs_to_a_logger_that_came_first(job):
    job = job("transformers")
    peaks, used = (job.scalars("logs", f"train/{name}") for name in (PEAK, USED))
    assert list(peaks) == [2, 4, 6, 8]
    assert_shows_the_spike(peaks, used, 4, 6)
    assert {entry["step"]: entry[PEAK] for entry in job.facts["history"]} == peaks


def test_transformers_logs_through_report_to(job):
    assert list(job("transformers").scalars("output", f"train/{PEAK}")) == [2, 4, 6, 8]


def test_the_metrics_of_an_evaluation_stay_as_they_are(job):
    evaluation = job("transformers").facts["evaluation"]
    assert "eval_loss" in evaluation
    assert [name for name in evaluation if "memory" in name] == []


@pytest.mark.parametrize("name", ["keras", "keras on jax"])
def test_keras_logs_to_loggers_that_come_first(job, name):
    job = job(name)
    peaks, used = (job.column("metrics.csv", column, "epoch") for column in (PEAK, USED))
    assert list(peaks.values()) == job.facts["history"][PEAK]
    assert_shows_the_spike(peaks, used, 1, 2)
    assert job.facts["is still last"]


def test_keras_logs_to_tensorboard(job):
    job = job("keras")
    assert job.scalars("logs", f"epoch_{PEAK}") == job.column("metrics.csv", PEAK, "epoch")


def test_keras_still_does_not_wait_for_each_batch(job):
    assert job("keras on jax").facts["dispatches early"] == [True, True]


def test_the_fullest_device_is_logged_and_left_alone(job):
    job = job("lightning")
    peaks = job.column("gpus/metrics.csv", "memory/device_peak_mib")
    assert peaks == {1: 20, 3: 530, 5: 530, 7: 530}
    assert job.column("gpus/metrics.csv", "memory/device_used_mib") == {1: 20, 3: 40, 5: 60, 7: 80}
    assert job.facts["trespasses"] == ["reset the peaks"]  # the job's own reset


def test_a_device_that_is_not_there_is_not_logged_as_zero(job):
    (row, *_) = job("lightning").rows("logs/metrics.csv")
    assert {name for name in row if "memory" in name} == {PEAK, USED}


@pytest.mark.parametrize("recording", ["recorded", "callback-alone"])
@pytest.mark.parametrize("name", JOBS)
def test_each_step_counts_once(job, name, recording):
    assert stormlog.analyze(job(name).folder / recording).steps == 8


@pytest.mark.parametrize(
    ("name", "phases"),
    [
        (
            "lightning",
            {"sanity check": 1, "train": 4, "train/forward": 16, "validate": 4}
            | {"test": 1, "predict": 1},
        ),
        (
            "transformers",
            {"train": 2, "train/forward": 16, "validate": 2, "validate/forward": 4}
            | {"predict": 1, "predict/forward": 2},
        ),
        ("keras", {"train": 2, "validate": 2, "predict": 1}),
        ("keras on jax", {"train": 2, "validate": 2, "predict": 1}),
    ],
)
def test_the_phases_are_marked_and_the_jobs_own_nest_in_them(job, name, phases):
    assert job(name).phases("recorded") == phases


@pytest.mark.parametrize("name", JOBS)
def test_an_error_ends_the_phase(job, name):
    assert job(name).phases("failed") == {"train": 2, "afterwards": 1}


@pytest.mark.parametrize("name", ["transformers", "keras", "keras on jax"])
def test_without_a_recording_nothing_is_written_or_said(job, name):
    job = job(name)
    assert not (job.folder / "stormlog-runs").exists()
    assert "Stormlog" not in job.errors


def test_a_failure_in_the_callback_is_told_once_and_training_goes_on(job):
    job = job("lightning")
    assert job.facts["steps despite the logger"] == 8
    assert job.errors.count("on_train_batch_end failed (ConnectionError: the server is away)") == 1


@pytest.mark.parametrize(
    ("module", "name", "package"),
    [
        ("torch", "LightningCallback", "lightning"),
        ("torch", "HuggingFaceCallback", "transformers"),
        ("tensorflow", "KerasCallback", "keras"),
    ],
)
def test_a_missing_library_gets_its_install_command(module, name, package):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "transformers", "keras"]))
from stormlog.{module} import {name}
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith(f"Run `pip install {package}`.\n")
