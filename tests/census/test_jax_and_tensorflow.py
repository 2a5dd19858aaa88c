"""JAX's and TensorFlow's arrays under the escalation. Each job has a process of its own."""

import json
import subprocess
import sys

import pytest

from support import MIB, ROOT, TENSORFLOW_ALONE, write_job

PRELUDE = f"""
    import json, sys
    sys.path.insert(0, {str(ROOT / "tests")!r})
    from censuses import Censuses, held
"""


def figures(folder, source):
    script = write_job(folder, PRELUDE + source)
    process = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def of_jax(tmp_path_factory):
    source = """
    import jax, jax.numpy as jnp, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)

    def placed(*axes):
        sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec(*axes))
        return jax.jit(lambda: jnp.ones(2**18), out_shardings=sharding)().block_until_ready()

    split, copied, opened, one = placed("x"), placed(), placed("x"), jnp.ones(2**18)
    shards = [opened, *(shard.data for shard in opened.addressable_shards)]
    aliases = [one.block_until_ready(), np.asarray(one), jax.device_put(one)]
    donated = [jnp.zeros(2**18), jnp.ones(2**18) * 2]
    donated[0].delete()
    del opened, one
    live = len(jax.live_arrays())
    found = {n: held(n).array_bytes for n in ("split", "copied", "shards", "aliases", "donated")}
    found["new arrays"] = len(jax.live_arrays()) - live

    traces, history, censuses = [], [], Censuses()
    update = jax.jit(lambda x: traces.append(1) or x + 1)

    def step():
        history.append(update(split))

    found["holder"] = censuses.gains(step)[0].holder.name
    found["line"] = censuses.line(step)
    print(json.dumps({**found, "traces": len(traces)}))
    """
    return figures(tmp_path_factory.mktemp("jax"), source)


def test_jax_shards_count_once_and_replicas_once_for_each_device(of_jax):
    assert (of_jax["split"], of_jax["shards"], of_jax["copied"]) == (MIB, MIB, 4 * MIB)


def test_jax_aliases_count_once_and_a_deleted_array_not_at_all(of_jax):
    assert (of_jax["aliases"], of_jax["donated"]) == (MIB, MIB)


def test_a_census_makes_no_jax_array(of_jax):
    assert of_jax["new arrays"] == 0


def test_a_jax_leak_is_traced_with_no_new_compilation(of_jax):
    assert (of_jax["holder"], of_jax["line"]) == ("history", "history.append(update(split))")
    assert of_jax["traces"] == 1


@pytest.fixture(scope="module")
def of_tensorflow(tmp_path_factory):
    source = """
    import keras, tensorflow as tf
    tf.config.set_visible_devices([], "GPU")

    model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, use_bias=False)])
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    model.optimizer.build(model.trainable_variables)
    found = dict(Censuses().take().roles["host"])

    one = tf.ones(2**18)
    aliases = [one, tf.identity(one), tf.reshape(one, (512, 512)), tf.constant(["a"])]
    halves = [tf.ones(2**19, tf.bfloat16), tf.ones(0), tf.constant(True)]
    del one
    found |= {name: held(name).array_bytes for name in ("aliases", "halves")}
    cached = tf.data.Dataset.range(4).cache().batch(2)
    on_disk = tf.data.Dataset.range(4).cache("file").batch(2)
    found["caches"] = [n.path[0].step.name for n in Censuses().take().nodes if n.notes.native]

    class Converted:
        def __array__(self, *arguments, **options):
            found["while converting"] = Censuses(wide=True).take().roles["host"]["parameters"]
            return aliases[0].numpy()

    tf.constant(Converted())

    import faulthandler, stormlog, threading, types
    from stormlog.tensorflow._inspector import Tensors

    faulthandler.dump_traceback_later(120, exit=True)
    with stormlog.record("recording", disable="escalation"):
        tf.config.experimental.set_synchronous_execution(False)
        counted = threading.Event()
        # In a variable, since its callback goes when it does.
        waiting = tf.function(lambda: tf.numpy_function(counted.wait, [], tf.bool))
        pending = waiting()
        threading.Thread(target=lambda: (Censuses().take(), counted.set())).start()
        counted.wait()
        tf.config.experimental.set_synchronous_execution(True)
        found["after waiting"] = bool(pending), held("aliases").array_bytes
    remote = types.SimpleNamespace(backing_device="/job:ps/replica:0/task:1/device:CPU:0")
    found["remote"] = Tensors().reader(type(pending))(remote).buffers

    outputs, censuses = [], Censuses()
    double = tf.function(lambda x: x * 2)

    def step():
        outputs.append(double(aliases[0]))

    found["holder"] = censuses.gains(step)[0].holder.name
    found["line"] = censuses.line(step)
    print(json.dumps({**found, "traces": double.experimental_get_tracing_count()}))
    """
    return figures(tmp_path_factory.mktemp("tensorflow"), f"    {TENSORFLOW_ALONE}{source}")


def test_keras_weights_and_optimizer_state_are_told_apart(of_tensorflow):
    # The loss's running mean is two variables of four bytes.
    assert of_tensorflow["parameters"] == MIB + 8
    assert of_tensorflow["optimizer state"] == pytest.approx(MIB, abs=64)


def test_tensorflow_aliases_count_once_in_any_dtype(of_tensorflow):
    assert (of_tensorflow["aliases"], of_tensorflow["halves"]) == (MIB, MIB + 1)


def test_a_tensor_that_is_still_being_made_is_passed_over(of_tensorflow):
    assert of_tensorflow["while converting"] == of_tensorflow["parameters"]


def test_a_tensor_that_another_thread_has_yet_to_compute_is_not_waited_for(of_tensorflow):
    assert of_tensorflow["after waiting"] == [True, MIB]


def test_a_tensor_on_another_task_is_not_fetched(of_tensorflow):
    assert of_tensorflow["remote"] == []


def test_only_a_cache_in_memory_is_noted(of_tensorflow):
    assert of_tensorflow["caches"] == ["cached"]


def test_a_tensorflow_leak_is_traced_with_no_new_graph(of_tensorflow):
    assert of_tensorflow["holder"] == "outputs"
    assert of_tensorflow["line"] == "outputs.append(double(aliases[0]))"
    assert of_tensorflow["traces"] == 1
