"""JAX's profiler classes."""
