"""Tensors, variables, functions and datasets."""

import threading
import time

import numpy as np
import tensorflow as tf


@tf.function(autograph=False)
def add_to(variable, x):
    return variable.assign_add(x)


@tf.function(autograph=False)
def call_back():
    return tf.numpy_function(lambda: time.sleep(0.005) or np.ones(3, "f4"), [], tf.float32)


class Job:
    def __init__(self, random):
        self.random = random
        self.variable = tf.Variable(tf.ones(8))
        self.any_shape = tf.Variable(tf.ones(8), shape=tf.TensorShape(None))
        self.others = {}

    def _size(self):
        return self.random.randrange(1, 2000)

    def convert(self):
        self.others["converted"] = [
            tf.constant([1.0] * self._size()),
            tf.constant(np.ones(self._size())),
            tf.convert_to_tensor([np.ones(3), np.ones(3)]),
        ]

    def fail_to_convert(self):
        try:
            tf.constant([[1], [1, 2]])
        except ValueError as error:
            self.others["error"] = error

    def assign(self):
        self.others["before"] = self.variable.read_value()
        self.variable.assign_add(tf.ones(8))
        self.any_shape.assign(tf.ones(self._size()))
        return float(tf.reduce_sum(self.others["before"]))

    def make_a_variable(self):
        self.others["variable"] = tf.Variable(tf.ones(self._size()))
        self.others["variable"].scatter_nd_update([[0]], [2.0])

    def differentiate(self):
        with tf.GradientTape(persistent=True) as self.others["tape"]:
            loss = tf.reduce_sum(tf.gather(self.variable, [1, 2]) ** 2)
        self.others["gradient"] = self.others["tape"].gradient(loss, self.variable)
        return self.others["gradient"].values.numpy().tolist()

    def call_a_function(self):
        self.others["result"] = add_to(self.variable, tf.ones(8))
        return self.others["result"].numpy().tolist()

    def trace(self):
        def function(x):
            self.others["symbolic"] = x + 1
            return self.others["symbolic"]

        self.others["function"] = tf.function(function, autograph=False)
        return float(self.others["function"](tf.constant(1.0)))

    def make_odd_tensors(self):
        self.others["odd"] = [
            tf.constant(["a", "bc"]),
            tf.ones(0),
            tf.ones(3, tf.bfloat16),
            tf.SparseTensor([[0]], [1.0], [4]),
            tf.TensorArray(tf.float32, 2),
        ]

    def read_a_dataset(self):
        self.others["dataset"] = tf.data.Dataset.range(4).cache()
        self.others["iterator"] = iter(self.others["dataset"])
        return [int(number) for number in self.others["iterator"]]

    def run_ahead(self):
        """The result has no shape until the operation has had the interpreter."""
        tf.config.experimental.set_synchronous_execution(False)
        try:
            self.others["pending"] = call_back()
            time.sleep(0.005)
        finally:
            tf.config.experimental.set_synchronous_execution(True)
        return self.others["pending"].numpy().tolist()

    def convert_on_another_thread(self):
        thread = threading.Thread(target=lambda: self.others.update(other=tf.ones(100) * 2))
        thread.start()
        self.convert()
        thread.join()
