"""TensorFlow's profiler classes."""
