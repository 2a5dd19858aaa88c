"""Stormlog's TensorFlow plugin."""
