"""Train a two-layer network with NumPy alone. `--leak` keeps every step's activations."""

import argparse
import time

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--leak", action="store_true")
args = parser.parse_args()

BATCH, FEATURES, HIDDEN = 256, 256, 1024
LEARNING_RATE = 0.002


def train():
    random = np.random.default_rng(0)
    truth = random.standard_normal(FEATURES, np.float32) / FEATURES**0.5
    first = random.standard_normal((FEATURES, HIDDEN), np.float32) / FEATURES**0.5
    second = np.zeros(HIDDEN, np.float32)
    probes = []

    for step in range(1, args.steps + 1):
        time.sleep(0.01)  # stands in for reading a batch from disk
        inputs = random.standard_normal((BATCH, FEATURES), np.float32)
        hidden = np.maximum(inputs @ first, 0)
        error = hidden @ second - inputs @ truth
        first -= LEARNING_RATE / BATCH * inputs.T @ (np.outer(error, second) * (hidden > 0))
        second -= LEARNING_RATE / BATCH * hidden.T @ error

        if args.leak:
            # Meant to keep eight numbers, but a slice keeps the whole array that it views.
            probes.append(hidden[0, :8])
        if step % 100 == 0:
            print(f"step {step} loss {np.mean(error**2):.6f}")


train()
