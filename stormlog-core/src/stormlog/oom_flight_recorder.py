"""The out-of-memory flight recorder, as in Stormlog 0.4."""

from stormlog._profilers.formats.oom import (
    OOMExceptionClassification,
    OOMFlightRecorder,
    OOMFlightRecorderConfig,
    classify_oom_exception,
)

__all__ = [
    "OOMExceptionClassification",
    "OOMFlightRecorder",
    "OOMFlightRecorderConfig",
    "classify_oom_exception",
]
