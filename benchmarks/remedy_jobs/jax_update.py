"""Update large weights with a compiled step."""

import jax
import jax.numpy as jnp


@jax.jit
def step(state, rate):
    return [0.99 * each + rate * jnp.sin(each) for each in state]


state = [jnp.full((4096, 4096), float(n)) for n in range(8)]
for _ in range(12):
    state = step(state, 0.1)
    jax.block_until_ready(state)
