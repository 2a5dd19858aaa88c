"""Find a leak in a TensorFlow job with `tfmemprof`.

From the root of a checkout: python -m examples.scenarios.tf_end_to_end_scenario
"""

from examples.scenarios._end_to_end import ELEMENTS, main


def make_step():
    import tensorflow as tf

    weights = tf.ones(ELEMENTS)
    return lambda number: tf.tanh(weights * float(number))


if __name__ == "__main__":
    main("tfmemprof", "stormlog.tensorflow.cli", __spec__.name, make_step)
