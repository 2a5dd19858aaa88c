"""Describe the machine and JAX's devices."""

from stormlog.jax._profilers.device import get_device_info, get_system_info

__all__ = ["get_device_info", "get_system_info"]
