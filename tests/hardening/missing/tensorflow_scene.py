import keras
import tensorflow as tf
from hardening.missing import counts_steps, held

from stormlog.plugin import Accumulation, Compilation


def job():
    global plain_tensor, plain_variable
    result = tf.function(lambda x: x + 1, autograph=False)(tf.ones(2))
    tf.data.Dataset.range(2).cache()
    keras.Sequential()
    keras.callbacks.CallbackList().on_train_batch_end(0)
    plain_tensor, plain_variable = tf.ones(2**20), tf.Variable(tf.ones(2**20))
    return result.numpy().tolist()


def features(recording, inventory, files):
    accumulating = {event.what for event in recording.events(Accumulation)}
    return {
        "memory": [t for t in recording.timelines() if t.series.name == "allocated_bytes"],
        "traces": recording.events(Compilation),
        "caches": "tf.data cache" in accumulating,
        "models": "Keras model" in accumulating,
        "steps": counts_steps(recording),
        "tensors": held(inventory, "plain_tensor"),
        "variables": held(inventory, "plain_variable"),
    }
