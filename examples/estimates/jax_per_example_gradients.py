"""Per-example gradients, as for differential privacy, hold a copy of the model for each example."""

import jax
import jax.numpy as jnp

import stormlog.jax

WIDTH, BATCH = 512, 64


def loss(weights, example):
    hidden = jnp.tanh(example @ weights["hidden"])
    return jnp.sum((hidden @ weights["output"]) ** 2)


def batch_gradient(weights, batch):
    return jax.grad(loss)(weights, batch)


per_example_gradients = jax.vmap(jax.grad(loss), in_axes=(None, 0))

if __name__ == "__main__":
    matrix = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)
    arguments = (
        {"hidden": matrix, "output": matrix},
        jax.ShapeDtypeStruct((BATCH, WIDTH), "float32"),
    )
    summed = stormlog.jax.estimate(batch_gradient, *arguments)
    per_example = stormlog.jax.estimate(per_example_gradients, *arguments)
    print(summed, per_example, sep="\n\n")
