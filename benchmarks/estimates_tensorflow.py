"""Keras's cases for estimates.py: `train_on_batch` with Adam."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import stormlog.tensorflow

# Resident memory would show the allocator's pool. With this, the allocator counts its own peak.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
SHARES_A_PROCESS = True

CASES = {
    "mlp": (256, 2048, 8192),
    "convnet": (8, 16, 32),
    "transformer": (4, 16, 32),
    "lstm": (32, 64, 128),
}


def mlp():
    inputs = x = keras.Input((1024,))
    for _ in range(6):
        x = layers.Dense(1024, activation="relu")(x)
    return inputs, x


def convnet():
    inputs = x = keras.Input((64, 64, 3))
    for filters in (32, 64, 128, 128):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same")(x)))
        x = layers.MaxPooling2D()(x) if filters == 64 else x
    return inputs, layers.GlobalAveragePooling2D()(x)


def transformer():
    inputs = keras.Input((128,), dtype="int32")
    x = layers.Embedding(8000, 256)(inputs)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64, dropout=0.1)(x, x))
        wide = layers.Dense(1024, activation="gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(256)(wide))
    return inputs, layers.GlobalAveragePooling1D()(x)


def lstm():
    inputs = keras.Input((100, 64))
    return inputs, layers.LSTM(256)(layers.LSTM(256, return_sequences=True)(inputs))


def build(case):
    inputs, features = globals()[case]()
    model = keras.Model(inputs, layers.Dense(10)(features))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def estimate(case, batch_size):
    model = build(case)
    return stormlog.tensorflow.estimate(model, (batch_size, *model.input_shape[1:])).peak_bytes


def measure(case, batch_size):
    keras.backend.clear_session()
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    model = build(case)
    batch = np.ones((batch_size, *model.input_shape[1:]), model.input.dtype)
    labels = np.zeros(batch_size, "int32")
    for _ in range(2):
        tf.config.experimental.reset_memory_stats("CPU:0")
        model.train_on_batch(batch, labels)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
