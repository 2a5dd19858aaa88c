"""JAX's part of the profiler classes."""
