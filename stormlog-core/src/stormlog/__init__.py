"""Stormlog says what holds a job's memory, which line made it and what to change."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from stormlog._version import __version__

# The framework distributions add their sub-packages from other folders.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from stormlog._analysis.report import Report, analyze
    from stormlog._capture.api import phase, record, step
    from stormlog._errors import StormlogError
    from stormlog._escalation.on_demand import Inventory, inspect
    from stormlog._export import export
    from stormlog._load import load
    from stormlog._records import Finding
    from stormlog._storage.recording import Recording

__all__ = [
    "Finding",
    "Inventory",
    "Recording",
    "Report",
    "StormlogError",
    "__version__",
    "analyze",
    "export",
    "inspect",
    "load",
    "phase",
    "record",
    "step",
]

# Names load on first use, so that `import stormlog` costs a library next to nothing.
_HOMES = {
    "Finding": "_records",
    "Inventory": "_escalation.on_demand",
    "Recording": "_storage.recording",
    "Report": "_analysis.report",
    "StormlogError": "_errors",
    "analyze": "_analysis.report",
    "export": "_export",
    "inspect": "_escalation.on_demand",
    "load": "_load",
    "phase": "_capture.api",
    "record": "_capture.api",
    "step": "_capture.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"stormlog.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
