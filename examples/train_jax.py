"""Train a small autoencoder with JAX. `--leak` keeps every step's reconstructions."""

import argparse
import time

import jax
import jax.numpy as jnp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--leak", action="store_true")
args = parser.parse_args()

BATCH, FEATURES, HIDDEN = 256, 1024, 128
LEARNING_RATE = 5.0


def evaluate(weights, inputs):
    outputs = jnp.tanh(inputs @ weights["encoder"]) @ weights["decoder"]
    loss = jnp.mean((outputs - inputs) ** 2)
    return loss, {"loss": loss, "outputs": outputs}


@jax.jit
def update(weights, step):
    inputs = jax.random.normal(jax.random.key(step), (BATCH, FEATURES))
    gradients, metrics = jax.grad(evaluate, has_aux=True)(weights, inputs)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), metrics


def train():
    encoder = jax.random.normal(jax.random.key(0), (FEATURES, HIDDEN)) / FEATURES**0.5
    weights = {"encoder": encoder, "decoder": jnp.zeros((HIDDEN, FEATURES))}
    history = []

    for step in range(1, args.steps + 1):
        time.sleep(0.01)  # stands in for reading a batch from disk
        weights, metrics = update(weights, step)
        loss = float(metrics["loss"])

        if args.leak:
            # Meant for a plot of the loss, but the metrics hold a batch of outputs too.
            history.append(metrics)
        if step % 100 == 0:
            print(f"step {step} loss {loss:.6f}")


train()
