"""What `doctor` and `plugins` say of PyTorch."""

import json

from support import cli


def test_doctor_tries_the_cpu_and_says_that_it_has_no_counters(tmp_path):
    alone = {"STORMLOG_DISABLE": "host,cuda,jax,tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    assert result.returncode == 0, result.stdout
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cpu"]["verdict"] == "works"
    assert "has no counters" in found["limitations"][0]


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
