"""What `doctor` and `plugins` say of PyTorch."""

import json

import pytest

from support import cli


def test_doctor_tries_the_cpu_and_says_that_it_has_no_counters(tmp_path):
    alone = {"STORMLOG_DISABLE": "host,cuda,jax,tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    assert result.returncode == 0, result.stdout
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cpu"]["verdict"] == "works"
    assert "has no counters" in found["limitations"][0]


@pytest.mark.parametrize(
    ("uuids", "allocator", "names", "limitation"),
    [
        (["a", "b"], "native", ["cuda:0", "cuda:1"], None),
        (["a"], "cudaMallocAsync", ["cuda:0"], "cudaMallocAsync does not count"),
        ([], "native", [], "built for CUDA, but finds no such device"),
    ],
)
def test_doctor_lists_a_cuda_builds_devices_and_limits(
    torch_job, uuids, allocator, names, limitation
):
    job = torch_job(f"""
        import json
        from stormlog.torch import _plugin
        Accelerator("cuda", {uuids}, allocator="{allocator}").initialise()
        with record():
            devices = [device.name for device in _plugin.stormlog_devices()]
            print(json.dumps([devices, list(_plugin.stormlog_limitations())[1:]]))
    """)
    devices, limitations = json.loads(job.output)
    assert [name for name in devices if name != "mps:0"] == [*names, "cpu"]
    assert [limitation in text for text in limitations] == [True] * bool(limitation)


def test_a_device_that_computes_wrongly_fails_the_check(torch_job):
    job = torch_job("""
        from stormlog.plugin import Device
        from stormlog.torch import _plugin
        torch.nn.functional.conv2d = lambda image, kernel: image * float("nan")
        with record():
            try:
                _plugin.stormlog_check_device(Device(name="cpu"))
            except RuntimeError as error:
                print(error)
    """)
    assert job.output == "A convolution on cpu gave a wrong result.\n"
