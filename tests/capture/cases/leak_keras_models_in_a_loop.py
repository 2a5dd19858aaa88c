# A search builds a new model for each trial, and Keras keeps what it traced for the old ones.
# expect: leak cause=native
import keras
import numpy as np

inputs = np.ones((32, 64), "float32")
for _ in range(20):
    layers = [keras.layers.Dense(512, "relu"), keras.layers.Dense(512), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((64,)), *layers])  # blame
    model.compile("adam", "mse")
    model.train_on_batch(inputs, inputs[:, 0])
