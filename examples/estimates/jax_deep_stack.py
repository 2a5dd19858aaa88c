"""A deep stack in plain JAX, with and without checkpointing."""

import jax
import jax.numpy as jnp

import stormlog.jax

DEPTH, WIDTH, BATCH = 32, 256, 2048


def layer(x, weights):
    return x + jnp.tanh(x @ weights), None


def gradient(layer):
    def loss(weights, x):
        x, _ = jax.lax.scan(layer, x, weights)
        return jnp.mean(x**2)

    return jax.jit(jax.grad(loss))


if __name__ == "__main__":
    weights = jax.ShapeDtypeStruct((DEPTH, WIDTH, WIDTH), jnp.float32)
    batch = jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float32)
    plain = stormlog.jax.estimate(gradient(layer), weights, batch)
    checkpointed = stormlog.jax.estimate(gradient(jax.checkpoint(layer)), weights, batch)
    # The same saving can be learnt without editing the model.
    what_ifs = plain.what_ifs()
    print(plain, checkpointed, what_ifs, sep="\n\n")
