"""Arrays that are donated, deleted, sharded, or still being computed."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_num_cpu_devices", 2)
_SPLIT = jax.sharding.NamedSharding(
    jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.sharding.PartitionSpec("x")
)
_SHAPE = (64, 64)


@functools.partial(jax.jit, donate_argnums=0)
def update(x):
    return jnp.tanh(x @ x)


@jax.jit
def call_back(x):
    return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


class Job:
    def __init__(self, random):
        self.random = random
        self.arrays = [self._new() for _ in range(6)]
        self.others = {"sharded": jax.device_put(self._new(), _SPLIT)}

    def _new(self):
        return jnp.full(_SHAPE, self.random.random() / 64)

    def _index(self):
        return self.random.randrange(len(self.arrays))

    def donate(self):
        index, deleted = self._index(), []
        for _ in range(8):
            old = self.others["donated"] = self.arrays[index]
            self.arrays[index] = update(old)
            deleted.append(old.is_deleted())
        return deleted

    def donate_shards(self):
        self.others["shards"] = self.others["sharded"].addressable_shards
        self.others["sharded"] = update(self.others["sharded"])

    def delete(self):
        index = self._index()
        self.others["deleted"], self.arrays[index] = self.arrays[index], self._new()
        self.others["deleted"].delete()

    def delete_one_shard(self):
        array = self.others["broken"] = jax.device_put(self._new(), _SPLIT)
        array.addressable_shards[0].data.delete()

    def copy_to_the_host(self):
        array = self.others["copied"] = self.arrays[self._index()] + 1
        self.others["copy"] = np.asarray(array)
        return float(self.others["copy"].sum())

    def move(self):
        self.others["moved"] = jax.device_put(self._new(), jax.devices()[1], donate=True)
        self.others["borrowed"] = jax.device_put(np.ones(_SHAPE, "f4"))

    def wait_for_python(self):
        self.others["called"] = call_back(self.arrays[self._index()] + 1)
        return float(self.others["called"].sum())

    def trace(self):
        def function(x):
            self.others["tracer"] = x * x
            return self.others["tracer"].sum()

        self.others["gradient"], self.others["pullback"] = jax.vjp(function, self._new())
        return float(self.others["gradient"])

    def make_odd_arrays(self):
        self.others["odd"] = [
            jax.random.key(0),
            jnp.ones(0),
            jnp.ones(3, jnp.int4),
            jax.new_ref(jnp.ones(3)),
        ]
        self.others["odd"][-1][0] = 2.0

    def donate_on_another_thread(self):
        def work():
            self.others["threaded"] = update(update(jnp.ones(_SHAPE)))

        thread = threading.Thread(target=work)
        thread.start()
        self.delete()
        thread.join()
