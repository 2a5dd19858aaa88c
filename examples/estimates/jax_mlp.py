"""An MLP over a pytree of parameters. Run it, or find its largest batch:

stormlog fit jax_mlp.py:training --memory 1GiB --vary batch_size
"""

from itertools import pairwise

import jax
import jax.numpy as jnp

import stormlog.jax

WIDTHS = (784, 1024, 1024, 10)


def initial_params():
    return [{"w": jnp.zeros((i, o)), "b": jnp.zeros(o)} for i, o in pairwise(WIDTHS)]


def loss(params, images, labels):
    x = images
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    scores = jax.nn.log_softmax(x @ params[-1]["w"] + params[-1]["b"])
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def step(params, images, labels):
    gradients = jax.grad(loss)(params, images, labels)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def training(batch_size):
    """The function and its arguments. Nothing is allocated."""
    images = jax.ShapeDtypeStruct((batch_size, WIDTHS[0]), jnp.float32)
    labels = jax.ShapeDtypeStruct((batch_size,), jnp.int32)
    return step, jax.eval_shape(initial_params), images, labels


if __name__ == "__main__":
    estimate = stormlog.jax.estimate(*training(batch_size=32))
    donated = estimate.what_if(donate="params")
    print(estimate, donated, sep="\n\n")
