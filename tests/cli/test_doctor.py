import json

import pytest

from stormlog._cli import doctor_child
from stormlog._plugins.discovery import Plugin
from support import cli

# What the frameworks log and raise. They say the same for a wrong cuDNN and for a full device.
GPUS = """
    INIT_FAILED = "FAILED_PRECONDITION: DNN library initialization failed."
    CASES = {
        "mismatch": (
            "Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.3.0.", INIT_FAILED
        ),
        "torch mismatch": ("", "cuDNN version incompatibility: PyTorch was compiled against 9.1"),
        "missing symbol": ("", "libcudnn_ops.so.9: undefined symbol: cudnnGetLibConfig"),
        "full": ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", INIT_FAILED),
        "full, cuDNN loaded": (
            "Successfully opened dynamic library libcudnn.so.8\\nLoaded cuDNN version 8907",
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1048576 bytes.",
        ),
        "full, by its figures": (
            "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\\n"
            "Memory usage: 4325376 bytes free, 8505131008 bytes total.",
            INIT_FAILED,
        ),
        "roomy": ("Memory usage: 8005131008 bytes free, 8505131008 bytes total.", INIT_FAILED),
        "sound": ("Loaded cuDNN version 90300", None),
        "crash": ("", None),
    }

    @hookimpl
    def stormlog_devices():
        return [Device(name=name, capacity_bytes=2**30) for name in CASES]

    @hookimpl
    def stormlog_limitations():
        return ["These have no counters."]

    @hookimpl
    def stormlog_check_device(device):
        log, error = CASES[device.name]
        os.write(2, log.encode() + b"\\n")
        if device.name == "crash":
            os.kill(os.getpid(), 9)
        if error:
            raise RuntimeError(error)
"""


@pytest.fixture(autouse=True)
def without_frameworks(monkeypatch):
    monkeypatch.setenv("STORMLOG_DISABLE", "torch,jax,tensorflow,cuda")


def examined(result):
    return {found["plugin"]: found for found in json.loads(result.stdout)["examined"]}


def test_doctor_lists_devices_limits_and_gaps_without_using_a_device(install, tmp_path):
    install("gpus", GPUS)
    install("broken", "raise ImportError('no driver')")
    result = cli("doctor", cwd=tmp_path)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert {"gpus crash 1.0 GiB", "gpus These have no counters."} <= set(lines)
    assert lines[lines.index("Problems") + 1 :] == ["broken ImportError: no driver"]
    for start in ("python 3.", "host host", "RAM available", "cgroup limit", "/dev/shm free"):
        assert any(line.startswith(start) for line in lines)


def test_check_tells_a_cudnn_mismatch_from_lack_of_memory(install, tmp_path):
    install("gpus", GPUS)
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path)
    gpus = examined(result)["gpus"]
    assert {name: check["verdict"] for name, check in gpus["checks"].items()} == {
        **dict.fromkeys(("mismatch", "torch mismatch", "missing symbol"), "cudnn_mismatch"),
        **dict.fromkeys(("full", "full, cuDNN loaded", "full, by its figures"), "out_of_memory"),
        "roomy": "failed",
        "sound": "works",
        "crash": "failed",
    }
    assert (result.returncode, gpus["error"]) == (1, "its process died: Killed")


def test_check_passes_when_every_device_works(install, tmp_path):
    install("gpus", GPUS + "\n    CASES = {'sound': CASES['sound']}")
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env={"PYTHONPATH": "site"})
    assert result.returncode == 0
    assert examined(result)["gpus"]["checks"]["sound"]["verdict"] == "works"


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise OSError('bus')", "OSError: bus"),
        ("return ['gpu']", "TypeError: stormlog_devices gave a str, not Device"),
        ("time.sleep(600)", "no answer within 2 s"),
    ],
)
def test_a_probe_that_fails_is_named(install, monkeypatch, body, error):
    install("probe", f"@hookimpl\ndef stormlog_devices(): {body}")
    if "sleep" in body:
        monkeypatch.setattr(doctor_child, "_TIMEOUT_S", 2)
    assert error in doctor_child.examine(Plugin(name="probe"), check=False).error


def test_a_mix_of_install_routes_is_a_problem(install, tmp_path):
    install("stormlog")
    install("stormlog-core")
    (problem,) = json.loads(cli("doctor", "--format", "json", cwd=tmp_path).stdout)["problems"]
    assert problem.startswith("Both stormlog and stormlog-core")
