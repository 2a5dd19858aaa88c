"""TensorFlow's part of the profiler classes."""
