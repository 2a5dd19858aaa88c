"""Entry points of the built-in analyzers. Each names a module that has `findings_in`.

The watcher loads them before the job can start, and the summary's time is added to the job's. So
an analyzer is imported only for a recording that it applies to.
"""

from collections.abc import Callable
from importlib import import_module

from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl


class _Analyzer:
    def __init__(self, module: str, applies: Callable[[Recording], object] = bool) -> None:
        self._module, self._applies = f"{__package__}.{module}", applies

    @hookimpl
    def stormlog_analyze(self, recording: Recording) -> list[Finding]:
        if not self._applies(recording):
            return []
        return list(import_module(self._module).findings_in(recording))


def _used_a_device(recording: Recording) -> bool:
    return any(map(recording.timelines, (series_names.ALLOCATED, series_names.DRIVER)))


ending = _Analyzer("ending")
leak = _Analyzer("leak.analyzer")
ledger = _Analyzer("ledger.analyzer", _used_a_device)
phases = _Analyzer("peak.phases")
ranks = _Analyzer("ranks.analyzer", lambda recording: recording._places)
recompilation = _Analyzer("compilation.analyzer")
