"""A static argument that recompiles: stormlog run jax_static_argument.py [--fixed]"""

import sys

import jax
import jax.numpy as jnp


def update(weights, rate):
    return weights - rate * jnp.tanh(weights @ weights)


# Each value of a static argument is another program.
step = jax.jit(update) if "--fixed" in sys.argv else jax.jit(update, static_argnames="rate")

weights = jnp.eye(256)
for index in range(64):
    weights = step(weights, rate=0.1 * 0.99**index)
print(f"norm {jnp.linalg.norm(weights):.3f}")
