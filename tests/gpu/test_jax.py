"""JAX on a real CUDA GPU."""

import json

import pytest
from gpu.devices import require

from support import MIB, cli, run_job

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]


@pytest.fixture(scope="module", autouse=True)
def cuda():
    require("jax")


def test_the_peak_pool_and_limit_are_jaxs_own_and_the_gpu_is_listed_once(tmp_path):
    source = """
        import json, time, jax, jax.numpy as jnp
        jnp.ones(2**28).block_until_ready()
        kept = jnp.ones(2**20)
        time.sleep(3)
        print(json.dumps(jax.local_devices()[0].memory_stats()))
    """
    run = run_job(tmp_path, source, env={"JAX_CUDA_VISIBLE_DEVICES": "0"})
    stats = json.loads(run.process.stdout)
    gpu, _host = run.report["devices"]
    assert gpu["name"] == "cuda:0"
    assert run.report["peak_bytes"] == stats["peak_bytes_in_use"] >= 1024 * MIB
    assert gpu["reserved_bytes"] == stats["peak_pool_bytes"]
    assert gpu["capacity_bytes"] == stats["bytes_limit"]
    assert run.alarms == []


def test_the_asynchronous_pool_is_shown_as_a_pool_and_is_no_capacity(tmp_path):
    source = """
        import json, time, jax, jax.numpy as jnp
        kept = jnp.ones(2**28).block_until_ready()
        time.sleep(3)
        print(json.dumps(jax.local_devices()[0].memory_stats()))
    """
    settings = {"ALLOCATOR": "cuda_async", "PREALLOCATE": "true", "MEM_FRACTION": "0.25"}
    environment = {f"XLA_PYTHON_CLIENT_{name}": value for name, value in settings.items()}
    run = run_job(tmp_path, source, env=environment)
    stats, parts = json.loads(run.process.stdout), run.report["ledger"][0]["at_peak"]["parts"]
    assert "pool_bytes" not in stats
    assert parts["live"] + parts["pool"] == stats["bytes_limit"]
    assert run.report["devices"][0]["capacity_bytes"] > 3 * stats["bytes_limit"]
    assert run.alarms == []


def test_a_leak_inside_the_preallocated_pool_is_found(tmp_path):
    source = """
        import time, jax.numpy as jnp
        batch, history = jnp.ones(2**20), []
        for step in range(400):
            history.append(batch + step)
            time.sleep(0.02)
    """
    alarms = run_job(tmp_path, source).alarms
    assert [(alarm["kind"], alarm["device"]) for alarm in alarms] == [("leak", "cuda:0")]


def test_running_out_of_memory_is_reported_with_its_line(tmp_path):
    source = """
        import jax.numpy as jnp
        # 256 GiB. A far larger array may need more blocks than one kernel can be launched with.
        jnp.ones((2**18, 2**18)).block_until_ready()
    """
    run = run_job(tmp_path, source, exit_code=1)
    assert run.report["status"] == "oom"
    assert run.alarms[0]["location"]["line"] == run.line_of("jnp.ones")


def test_doctor_finds_that_the_gpu_works(tmp_path):
    alone = {"STORMLOG_DISABLE": "torch,tensorflow"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    (found,) = [each for each in json.loads(result.stdout)["examined"] if each["plugin"] == "jax"]
    assert found["checks"]["cuda:0"]["verdict"] == "works"
