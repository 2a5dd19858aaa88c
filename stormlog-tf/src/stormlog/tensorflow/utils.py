"""Describe the machine and TensorFlow's devices."""

from stormlog._legacy.profiling.tf_device import get_system_info

__all__ = ["get_system_info"]
