"""Entry points of the built-in analyzers, each a module with `findings_in`, and of the remedies.

The watcher loads them before the job can start, and the summary's time is added to the job's. So
an analyzer is imported only for a recording that it applies to.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from stormlog._model.remedies import Change, Situation


def _analyzer(module: str, applies: Callable[[Recording], object] = bool) -> ModuleType:
    @hookimpl
    def stormlog_analyze(recording: Recording) -> list[Finding]:
        if not applies(recording):
            return []
        return list(import_module(f"{__package__}.{module}").findings_in(recording))

    # Any other object would be registered anew for each analysis and each recorded block.
    plugin = ModuleType(module)
    vars(plugin).update(stormlog_analyze=stormlog_analyze)
    return plugin


def _used_a_device(recording: Recording) -> bool:
    return any(map(recording.timelines, (series_names.ALLOCATED, series_names.DRIVER)))


@hookimpl
def stormlog_remedies(situation: "Situation") -> list["Change"]:
    from stormlog._analysis.remedies.rules import changes_for

    return list(changes_for(situation))


ending = _analyzer("ending")
leak = _analyzer("leak.analyzer")
ledger = _analyzer("ledger.analyzer", _used_a_device)
phases = _analyzer("peak.phases")
ranks = _analyzer("ranks.analyzer", lambda recording: recording._places)
recompilation = _analyzer("compilation.analyzer")
