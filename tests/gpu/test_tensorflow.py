"""TensorFlow on a real CUDA GPU."""

import json

import pytest
from gpu.devices import require

from support import MIB, cli, run_job

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]


@pytest.fixture(scope="module", autouse=True)
def cuda():
    require("tensorflow")


def test_the_peak_is_tensorflows_own_the_limit_is_the_jobs_and_the_gpu_is_listed_once(tmp_path):
    source = """
        import time, tensorflow as tf
        gpu = tf.config.list_physical_devices("GPU")[0]
        time.sleep(1)
        tf.config.set_visible_devices(gpu, "GPU")
        limit = tf.config.LogicalDeviceConfiguration(2048)
        tf.config.set_logical_device_configuration(gpu, [limit])
        tf.fill([2**28], 1.0)
        kept = tf.fill([2**20], 1.0)
        time.sleep(3)
        print(tf.config.experimental.get_memory_info("GPU:0")["peak"])
    """
    run = run_job(tmp_path, source)
    gpu, _host = run.report["devices"]
    assert (gpu["name"], gpu["capacity_bytes"]) == ("cuda:0", 2048 * MIB)
    assert run.report["peak_bytes"] == int(run.process.stdout) >= 1024 * MIB
    assert run.alarms == []


def test_a_leak_inside_the_preallocated_pool_is_found(tmp_path):
    source = """
        import time, tensorflow as tf
        outputs = []
        for _ in range(400):
            outputs.append(tf.random.normal([2**20]))
            time.sleep(0.02)
    """
    alarms = run_job(tmp_path, source).alarms
    assert [(alarm["kind"], alarm["device"]) for alarm in alarms] == [("leak", "cuda:0")]


def test_running_out_of_memory_is_reported_with_its_line(tmp_path):
    source = """
        import tensorflow as tf
        tf.random.normal((2**20, 2**20))
    """
    run = run_job(tmp_path, source, exit_code=1)
    assert run.report["status"] == "oom"
    assert run.alarms[0]["location"]["line"] == run.line_of("tf.random")


def test_doctor_finds_that_the_gpu_works(tmp_path):
    alone = {"STORMLOG_DISABLE": "torch,jax"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    found = {each["plugin"]: each for each in json.loads(result.stdout)["examined"]}
    assert found["tensorflow"]["checks"]["cuda:0"]["verdict"] == "works"
