"""The telemetry sink's settings, as in Stormlog 0.4."""

from stormlog._profilers.formats.sink import TelemetrySinkConfig

__all__ = ["TelemetrySinkConfig"]
