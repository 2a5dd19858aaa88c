"""What `plugins` and `doctor` say of NVIDIA's driver."""

import ctypes.util
import json
import os

import psutil
import pytest
from stormlog_cuda.stand_in import (
    HOST_PID,
    LOST,
    MISMATCH,
    NO_PERMISSION,
    NOT_LOADED,
    NOT_SUPPORTED,
    TOTAL,
    UNKNOWN,
    WITHOUT_SIZE,
    gpu,
    init,
    machine,
    process,
    uuid,
)

from support import MIB, cli, write_job

ALONE = {"STORMLOG_DISABLE": "host,torch,jax,tensorflow"}


def ask(command, folder, environment):
    result = cli(command, "--format", "json", cwd=folder, env=ALONE | environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def state(folder, environment):
    (row,) = [row for row in ask("plugins", folder, environment) if row["name"] == "cuda"]
    return row["state"], row["reason"]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([init(NOT_LOADED)], "driver is not loaded"),
        ([init(MISMATCH)], "different versions"),
        ([init(NO_PERMISSION)], "denies this user access"),
        ([init(UNKNOWN)], "did not start: Unknown Error"),
        ([], "lists no GPU"),
    ],
)
def test_the_plugin_is_idle_with_the_drivers_reason(library, tmp_path, lines, reason):
    found, why = state(tmp_path, machine(library, tmp_path, *lines))
    assert found == "idle"
    assert reason in why


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver here")
def test_the_plugin_is_idle_without_the_library(tmp_path):
    found, why = state(tmp_path, {})
    assert found == "idle"
    assert "not installed" in why


def test_a_missing_pynvml_gets_the_install_command(library, tmp_path):
    write_job(tmp_path, "raise ModuleNotFoundError('pynvml')", "pynvml.py")
    environment = machine(library, tmp_path, gpu(0)) | {"PYTHONPATH": str(tmp_path)}
    assert state(tmp_path, environment) == ("idle", "pynvml is missing: pip install nvidia-ml-py")


def test_a_driver_that_is_slow_to_wake_is_no_failure(library, tmp_path):
    environment = machine(library, tmp_path, init(delay_ms=600_000), gpu(0))
    assert state(tmp_path, environment) == ("ready", None)


def test_doctor_lists_a_healthy_gpu_with_no_limit_but_sampling(library, tmp_path):
    environment = machine(library, tmp_path, gpu(0), process(0, os.getpid(), MIB))
    (found,) = ask("doctor", tmp_path, environment)["examined"]
    assert found["error"] is None
    assert found["devices"] == [
        {
            "name": "nvml:0",
            "capacity_bytes": TOTAL,
            "model": "NVIDIA Stand-in",
            "uuid": f"GPU-{uuid(0)}",
            "integrated": False,
        }
    ]
    (limitation,) = found["limitations"]
    assert "no high-water mark" in limitation


def test_doctor_says_that_a_gpu_shares_the_ram_and_that_all_are_process_1(library, tmp_path):
    lines = [gpu(0, memory=NOT_SUPPORTED), *[process(0, 1, MIB)] * 2]
    environment = machine(library, tmp_path, *lines) | {"FAKE_MODEL": "NVIDIA GB10"}
    (found,) = ask("doctor", tmp_path, environment)["examined"]
    (device,) = found["devices"]
    assert (device["integrated"], device["capacity_bytes"]) == (True, psutil.virtual_memory().total)
    _, shared, sandboxed = found["limitations"]
    assert "shares the host's RAM" in shared
    assert "gVisor" in sandboxed


def test_doctor_says_what_cannot_be_measured_and_why(library, tmp_path):
    lines = [
        *(gpu(0), gpu(101)),
        *(gpu(1), process(1, HOST_PID, MIB, WITHOUT_SIZE)),
        gpu(2, handle=NO_PERMISSION),
        gpu(3, handle=LOST),
        gpu(4, listing=NO_PERMISSION),
    ]
    (found,) = ask("doctor", tmp_path, machine(library, tmp_path, *lines))["examined"]
    assert [device["name"] for device in found["devices"]] == ["nvml:0.1", "nvml:1", "nvml:4"]
    expected = [
        "no high-water mark",
        "nvml:3: the driver has lost the GPU",
        "each process's memory on nvml:4: the driver denies",
        "may not use nvml:2",
        "without their memory",
        "--pid=host",
    ]
    for text, limitation in zip(expected, found["limitations"], strict=True):
        assert text in limitation
