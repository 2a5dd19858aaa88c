"""Stormlog says what holds a job's memory, which line made it and what to change.

PYTEST_DONT_REWRITE: pytest warns if a plugin's package is imported before it, as in a recorded job.
"""

from stormlog import _isolation
from stormlog._base.version import __version__

with _isolation.own_imports():
    import pkgutil
    from typing import TYPE_CHECKING, Any

    # The originals are taken now, since the rest loads on first use, which may be under a patch.
    from stormlog._base import lazy as _lazy
    from stormlog._base.display import Displayed as _Displayed
    from stormlog._process import originals as _originals  # noqa: F401

# The framework distributions add their sub-packages from other folders.
__path__ = pkgutil.extend_path(__path__, __name__)
_lazy.explain_missing_plugins(__path__)

if TYPE_CHECKING:
    from stormlog._analysis.report import Report, analyze
    from stormlog._base.errors import StormlogError
    from stormlog._capture.api import phase, record, step
    from stormlog._capture.inspection import Inventory, inspect
    from stormlog._model.recording import Recording
    from stormlog._model.records import Finding
    from stormlog._plugins.export import export
    from stormlog._plugins.load import load
    from stormlog.analyzer import GapFinding, MemoryAnalyzer
    from stormlog.context_profiler import profile_context, profile_function
    from stormlog.cpu_profiler import CPUMemoryProfiler, CPUMemoryTracker
    from stormlog.device_collectors import (
        DeviceMemoryCapabilities,
        DeviceMemoryCollector,
        DeviceMemorySample,
        build_device_memory_collector,
        detect_torch_runtime_backend,
    )
    from stormlog.oom_flight_recorder import (
        OOMExceptionClassification,
        OOMFlightRecorder,
        OOMFlightRecorderConfig,
        classify_oom_exception,
    )
    from stormlog.profiler import GPUMemoryProfiler, MemorySnapshot, ProfileResult
    from stormlog.telemetry import (
        ProjectedTelemetryRecord,
        TelemetryEventV2,
        TelemetryEventV3,
        TelemetryEventV4,
        load_telemetry_events,
        project_telemetry_event,
        project_telemetry_events,
        resolve_distributed_identity,
        telemetry_event_from_record,
        telemetry_event_to_dict,
        validate_telemetry_record,
    )
    from stormlog.timeline_markers import (
        TimelineMarker,
        derive_session_timeline_markers,
        derive_timeline_markers,
        timeline_marker_to_dict,
    )
    from stormlog.tracker import MemoryTracker, TrackingEvent
    from stormlog.utils import convert_bytes, format_bytes, get_gpu_info
    from stormlog.visualizer import MemoryVisualizer

__all__ = [
    "CPUMemoryProfiler",
    "CPUMemoryTracker",
    "DeviceMemoryCapabilities",
    "DeviceMemoryCollector",
    "DeviceMemorySample",
    "Finding",
    "GPUMemoryProfiler",
    "GapFinding",
    "Inventory",
    "MemoryAnalyzer",
    "MemorySnapshot",
    "MemoryTracker",
    "MemoryVisualizer",
    "OOMExceptionClassification",
    "OOMFlightRecorder",
    "OOMFlightRecorderConfig",
    "ProfileResult",
    "ProjectedTelemetryRecord",
    "Recording",
    "Report",
    "StormlogError",
    "TelemetryEventV2",
    "TelemetryEventV3",
    "TelemetryEventV4",
    "TimelineMarker",
    "TrackingEvent",
    "__version__",
    "analyze",
    "build_device_memory_collector",
    "classify_oom_exception",
    "convert_bytes",
    "derive_session_timeline_markers",
    "derive_timeline_markers",
    "detect_torch_runtime_backend",
    "export",
    "format_bytes",
    "get_gpu_info",
    "inspect",
    "load",
    "load_telemetry_events",
    "phase",
    "profile_context",
    "profile_function",
    "project_telemetry_event",
    "project_telemetry_events",
    "record",
    "resolve_distributed_identity",
    "step",
    "telemetry_event_from_record",
    "telemetry_event_to_dict",
    "timeline_marker_to_dict",
    "validate_telemetry_record",
]

# Programs choose between the GPU's classes and the CPU's by whether these can be imported.
_NEEDS = dict.fromkeys(("GPUMemoryProfiler", "profile_context", "profile_function"), "torch")
# Names load on first use, so that `import stormlog` costs a library next to nothing.
_load_name, __dir__ = _lazy.lazy_imports(globals(), needs=_NEEDS)


def _notebook_display() -> Any:
    from stormlog._integrations.notebook import display

    return display


_Displayed._renderer = _notebook_display


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext stormlog` calls."""
    from stormlog._integrations.notebook.extension import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """What `%unload_ext stormlog` calls."""
    from stormlog._integrations.notebook.extension import unload

    unload(shell)


def __getattr__(name: str) -> Any:
    if name in ("phase", "record", "step"):
        # attrs imports as it makes the recorder's classes.
        with _isolation.own_imports():
            return _load_name(name)
    return _load_name(name)
