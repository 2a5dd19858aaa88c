"""Stormlog's NVML plugin."""
