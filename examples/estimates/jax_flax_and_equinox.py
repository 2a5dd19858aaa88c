"""Training steps in Flax and Equinox, with Optax. It needs `flax`, `equinox` and `optax`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import stormlog.jax

WIDTH, BATCH = 512, 1024
adam = optax.adam(1e-3)


def flax_state():
    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, adam, wrt=nnx.Param)


@nnx.jit
def flax_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))


def equinox_state():
    model = eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0))
    return model, adam.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit(donate="all")
def equinox_step(model, state, x):
    gradients = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
    updates, state = adam.update(gradients, state)
    return eqx.apply_updates(model, updates), state


if __name__ == "__main__":
    batch = jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float32)
    # Each library's eval_shape builds the model without allocating it.
    in_flax = stormlog.jax.estimate(flax_step, *nnx.eval_shape(flax_state), batch)
    in_equinox = stormlog.jax.estimate(equinox_step, *eqx.filter_eval_shape(equinox_state), batch)
    print(in_flax, in_equinox, sep="\n\n")
