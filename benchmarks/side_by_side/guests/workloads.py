"""The jobs. Each runs for ever, and calls `step` after each of its steps."""

import ctypes
import itertools
import mmap
import runpy
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"
LEAK_BYTES_PER_S = 2**21


def small_operations(step):
    import torch

    torch.set_num_threads(1)
    weights = torch.full((8,), 0.5)
    while True:
        value = torch.ones(8)
        for _ in range(100):
            value = (value * weights + weights).tanh()
        step()


def leaking(step):
    history = []
    _leak(step, lambda piece: history.append(piece))


def leaking_natively(step):
    _leak(step, lambda piece: ctypes.pythonapi.Py_IncRef(ctypes.py_object(piece)))


def _leak(step, keep):
    """It leaks by the clock, so that its size is bounded on any machine."""
    import numpy as np

    kept_bytes, started_s, piece_bytes = 0, time.monotonic(), 2**17

    def leak():
        nonlocal kept_bytes
        if kept_bytes < (time.monotonic() - started_s) * LEAK_BYTES_PER_S:
            keep(np.ones(piece_bytes, np.uint8))
            kept_bytes += piece_bytes
        step()

    small_operations(leak)


def distilgpt2(step):
    sys.argv[1:] = ["--steps", str(10**9)]
    # The example prints a line for each step.
    runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"), {"print": lambda line: step()})


def jax_loop(step):
    import jax
    import jax.numpy as jnp

    def loss(weights, inputs):
        return jnp.mean((jnp.tanh(inputs @ weights) @ weights.T - inputs) ** 2)

    update = jax.jit(lambda weights, inputs: weights - 0.01 * jax.grad(loss)(weights, inputs))
    inputs = jax.random.normal(jax.random.key(0), (128, 256))
    weights = jax.random.normal(jax.random.key(1), (256, 128)) / 16
    while True:
        weights = update(weights, inputs).block_until_ready()
        step()


def keras_fit(step):
    import keras
    import tensorflow as tf

    class Steps(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            step()

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(256, activation="tanh"), keras.layers.Dense(512)]
    model = keras.Sequential([keras.Input((512,)), *layers])
    model.compile(optimizer="adam", loss="mse")
    inputs = tf.random.normal((128, 512))
    data = tf.data.Dataset.from_tensors((inputs, inputs)).repeat()
    model.fit(data, steps_per_epoch=10**9, callbacks=[Steps()], shuffle=False, verbose=0)


def use(framework):
    """A framework's collectors have nothing to read until the job has used it."""
    if framework != "none":
        module = __import__(framework)
        getattr(module, "numpy", module).ones(8) + 1


def restless(step, framework="none", pause_s=0.03):
    """Mostly asleep. Its memory keeps changing, since a value that does not is cheaper to store."""
    use(framework)
    for pages in itertools.cycle(range(100, 800, 100)):
        with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as block:
            block[:: mmap.PAGESIZE] = bytes(pages)
            time.sleep(pause_s)
        step()
