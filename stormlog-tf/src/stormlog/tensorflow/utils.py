"""Describe the machine and TensorFlow's devices."""

from stormlog.tensorflow._profilers.device import get_system_info

__all__ = ["get_system_info"]
