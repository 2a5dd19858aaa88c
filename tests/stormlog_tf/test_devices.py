"""TensorFlow's counters, on a real runtime whose extra CPUs stand in for GPUs."""

import json

import pytest
from stormlog_jax.scenes import JAX_AND_SCIPY, ON_THE_CPU, UUID, cuda_driver, play

from stormlog.plugin import AllocatorSeen, DeviceSeen
from support import KERAS_EXTRAS, MIB, cli, without

JOB = """
with scene("early"):
    print("imported", "tensorflow" in sys.modules)
    import tensorflow as tf
    (cpu,) = tf.config.list_physical_devices("CPU")
    with stormlog.phase("which samples at its start and end"):
        pass
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    tf.ones(2**24)
    kept = tf.ones(2**20)
print("peak", tf.config.experimental.get_memory_info("CPU:0")["peak"])
with scene("reset"):
    tf.ones(2**25)
    tf.config.experimental.reset_memory_stats("CPU:0")

from stormlog._integrations.pytest.peak import Rises
with (rises := Rises()):
    reused = tf.ones(2**24)
rise = rises.main()
print("reused", rise.device, rise.bytes // 2**20, rise.most_bytes // 2**20)

# From here on, the job is told that it has three GPUs, hides the first and splits the last.
# It names them backwards, which changes nothing of TensorFlow's numbers.
del os.environ["TF_CPU_ALLOCATOR_USE_BFC"]
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import PhysicalDevice, context
from stormlog.tensorflow import _plugin

with scene("cpu"):
    pass

gpus = [PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(3)]
context, real_name, real_info = context(), pywrap_tfe.TF_DeviceListName, context().get_memory_info
context._physical_devices += gpus
context._visible_device_list += gpus[:0:-1]
context._virtual_device_map[gpus[2]] = [tf.config.LogicalDeviceConfiguration(256)] * 2
context.get_device_details = lambda device: {"device_name": "A100", "compute_capability": (8, 0)}
pywrap_tfe.TF_DeviceListName = lambda devices, index: (
    real_name(devices, index).replace(f"CPU:{index}", f"GPU:{index - 1}" if index else "CPU:0")
)
answers = {f"GPU:{index}": {"current": 2**20 << index, "peak": 2**23} for index in range(3)}
parent = os.getpid()

def get_memory_info(name):
    if os.getpid() != parent:
        open("asked-after-fork", "w").close()
    return answers.get(name) or real_info(name)

context.get_memory_info = get_memory_info
with scene("gpus"):
    if not (child := os.fork()):
        with stormlog.phase("which samples in the child"):
            pass
        os._exit(0)
    os.waitpid(child, 0)
    for answer in answers.values():
        answer["peak"] = 2**24
print("doctor", [device.name for device in _plugin.stormlog_devices()])
del os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]

for name, first in {"memory_guard": "", "cuda_malloc_async": "-1"}.items():
    os.environ |= {"TF_GPU_ALLOCATOR": name, "TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC": first}
    with scene(name):
        pass
del os.environ["TF_GPU_ALLOCATOR"], os.environ["TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC"]
context._config = tf.compat.v1.ConfigProto()
context._config.gpu_options.per_process_gpu_memory_fraction = 2
with scene("unified"):
    pass
context._config.gpu_options.experimental.use_cuda_malloc_async = True
context._virtual_device_map[gpus[1]] = [tf.config.LogicalDeviceConfiguration(256, None, 1)]
context._virtual_device_map[gpus[2]] = [
    tf.config.LogicalDeviceConfiguration(256, None, ordinal) for ordinal in (0, 1)
]
with scene("configured"):
    pass

answers.clear()
context._pluggable_devices += gpus
with scene("plugged"):
    pass
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf")
    return play(folder, cuda_driver(folder) + JOB, JAX_AND_SCIPY, TF_CPU_ALLOCATOR_USE_BFC="true")


def test_the_job_can_still_configure_tensorflow_and_its_peak_is_read_but_not_reset(job):
    assert job.printed("imported") == "False"
    recording = job.recording("early")
    assert recording.timeline("allocated_bytes", device="host").last == pytest.approx(4 * MIB, 0.01)
    peak = recording.timeline("allocated_peak_bytes", device="host").last
    assert peak == int(job.printed("peak")) >= 64 * MIB


def test_a_peak_that_the_job_resets_at_once_is_kept(job):
    assert job.recording("reset").timeline("allocated_peak_bytes", device="host").peak >= 128 * MIB


def test_a_limit_in_a_test_sees_the_reuse_of_tensorflows_pool(job):
    device, least_mib, most_mib = job.printed("reused").split()
    assert device == "host"
    assert 32 <= int(least_mib) <= 64 <= int(most_mib)


def test_the_cpus_usual_allocators_are_said_to_have_no_counters(job):
    assert job.recording("cpu").timelines("allocated_bytes") == []
    assert any("TensorFlow's own memory" in note for note in job.report("cpu").notes)


def test_gpus_have_cudas_numbers_and_a_split_one_is_summed_without_adding_peaks(job):
    report = job.report("gpus")
    uses = {u.name: (u.peak_bytes, u.reserved_bytes, u.capacity_bytes) for u in report.devices[:-1]}
    assert uses == {"cuda:1": (16 * MIB, None, 256 * MIB), "cuda:2": (6 * MIB, None, 512 * MIB)}
    assert any("size of its pool" in note for note in report.notes)
    assert [note for note in report.notes if "is split" in note and "peak on cuda:2" in note]
    seen = [e.device for e in job.recording("gpus").events(DeviceSeen) if e.plugin == "tensorflow"]
    assert [(d.model, d.uuid) for d in seen] == [("A100", f"GPU-{UUID}{n}") for n in (1, 2)]
    assert job.printed("doctor") == "['cuda:1', 'cuda:2', 'cpu']"


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ("gpus", (512 * MIB, True, None, False, ("GPU:1", "GPU:2"))),
        ("memory_guard", (512 * MIB, True, None, False, ("GPU:1", "GPU:2"))),
        ("cuda_malloc_async", (None, True, 512 * MIB, False, ("GPU:1", "GPU:2"))),
        ("unified", (512 * MIB, True, None, True, ("GPU:1", "GPU:2"))),
        ("configured", (None, False, None, False, ("GPU:0", "GPU:2"))),
    ],
)
def test_only_tensorflows_own_allocator_has_a_limit(job, scene, expected):
    (e,) = (e for e in job.recording(scene).events(AllocatorSeen) if e.device == "cuda:2")
    assert (e.limit_bytes, e.preallocated, e.first_pool_bytes, e.unified, e.aliases) == expected
    (use,) = (use for use in job.report(scene).devices if use.name == "cuda:2")
    assert use.capacity_bytes == e.limit_bytes


def test_a_fork_leaves_the_devices_alone(job):
    assert not job.script.with_name("asked-after-fork").exists()


def test_another_makers_gpu_without_statistics_is_explained(job):
    report = job.report("plugged")
    assert [use.name for use in report.devices] == ["host"]
    assert any("on gpu:1" in note and "no statistics" in note for note in report.notes)


def test_doctor_tries_the_cpu(tmp_path):
    alone = ON_THE_CPU | without(*KERAS_EXTRAS) | {"STORMLOG_DISABLE": "host,cuda,torch,jax"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cpu"]["verdict"] == "works"
    assert "finds no accelerator" in found["limitations"][1]
