"""Train a small autoencoder with Keras. `--leak` copies the weights after every step."""

import argparse
import time

import keras
import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--leak", action="store_true")
args = parser.parse_args()

BATCH, FEATURES, HIDDEN = 128, 512, 256


class Progress(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.checkpoints = []

    def on_train_batch_begin(self, batch, logs=None):
        time.sleep(0.01)  # stands in for reading a batch from disk

    def on_train_batch_end(self, batch, logs=None):
        if args.leak:
            # Meant for rolling back to the best step, but no older copy is ever dropped.
            self.checkpoints.append(self.model.get_weights())
        if (batch + 1) % 100 == 0:
            print(f"step {batch + 1} loss {logs['loss']:.6f}")


def make_batch(step):
    inputs = tf.random.stateless_normal((BATCH, FEATURES), seed=(step, 0))
    return inputs, inputs


keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
model = keras.Sequential(
    [
        keras.Input((FEATURES,)),
        keras.layers.Dense(HIDDEN, activation="tanh"),
        keras.layers.Dense(FEATURES),
    ]
)
model.compile(optimizer="adam", loss="mse")
data = tf.data.Dataset.range(args.steps).map(make_batch)
model.fit(data, callbacks=[Progress()], shuffle=False, verbose=0)
