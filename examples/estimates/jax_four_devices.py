"""One gradient on one device, under pmap and with sharding, on four virtual CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stormlog.jax

jax.config.update("jax_num_cpu_devices", 4)

WIDTH, BATCH = 512, 8192


def loss(weights, x):
    return jnp.mean(jnp.tanh(x @ weights) ** 2)


def averaged_gradient(weights, x):
    return jax.lax.pmean(jax.grad(loss)(weights, x), "devices")


def floats(*shape, split=None):
    mesh = Mesh(np.array(jax.devices("cpu")), ("devices",))
    sharding = split and NamedSharding(mesh, PartitionSpec(*split))
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


if __name__ == "__main__":
    gradient = jax.jit(jax.grad(loss))
    mapped = jax.pmap(averaged_gradient, "devices", in_axes=(None, 0), devices=jax.devices("cpu"))
    weights = floats(WIDTH, WIDTH)
    alone = stormlog.jax.estimate(gradient, weights, floats(BATCH, WIDTH))
    under_pmap = stormlog.jax.estimate(mapped, weights, floats(4, BATCH // 4, WIDTH))
    sharded = stormlog.jax.estimate(gradient, weights, floats(BATCH, WIDTH, split=["devices"]))
    print(alone, under_pmap, sharded, sep="\n\n")
