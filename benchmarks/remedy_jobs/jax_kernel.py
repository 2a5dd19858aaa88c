"""Fit a kernel's width by gradient descent."""

import jax
import jax.numpy as jnp


def rows_loss(width, rows, points):
    kernel = jnp.exp(-(rows @ points.T) / width)
    return jnp.log(kernel @ points[:, 0] ** 2).sum()


def loss(width, points):
    return rows_loss(width, points, points)


gradient = jax.jit(jax.grad(loss))
width, points = 30.0, jax.random.normal(jax.random.key(0), (9600, 24))
for _ in range(8):
    width -= 1e-6 * float(gradient(width, points))
