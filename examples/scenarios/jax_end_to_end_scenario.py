"""Find a leak in a JAX job with `jaxmemprof`.

From the root of a checkout: python -m examples.scenarios.jax_end_to_end_scenario
"""

from examples.scenarios._end_to_end import ELEMENTS, main


def make_step():
    import jax.numpy as jnp

    weights = jnp.ones(ELEMENTS)
    return lambda number: jnp.tanh(weights * float(number))


if __name__ == "__main__":
    main("jaxmemprof", "stormlog.jax.cli", __spec__.name, make_step)
