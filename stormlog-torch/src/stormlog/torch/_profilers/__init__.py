"""PyTorch's part of the profiler classes."""
