"""The telemetry sink's settings, as in Stormlog 0.4."""

from stormlog._legacy.formats.sink import TelemetrySinkConfig

__all__ = ["TelemetrySinkConfig"]
