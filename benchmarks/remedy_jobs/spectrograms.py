"""Shuffle decoded samples with tf.data."""

import tensorflow as tf


def decode(index):
    return tf.random.normal((512, 320)) + tf.cast(index, tf.float32)


samples = tf.data.Dataset.range(3000).map(decode).shuffle(1000).batch(8)
print(sum(float(tf.reduce_mean(batch)) for batch in samples))
