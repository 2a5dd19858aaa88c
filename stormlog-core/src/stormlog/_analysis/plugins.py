"""Entry points of the built-in analyzers. The watcher loads them before the job can start."""

from collections.abc import Iterable
from importlib import import_module

from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = f"{__package__}.{module}"

    @hookimpl
    def stormlog_analyze(self, recording: Recording) -> Iterable[Finding]:
        return list(import_module(self._module).findings_in(recording))


ending = _Deferred("ending")
leak = _Deferred("leak.analyzer")
phases = _Deferred("peak.phases")
recompilation = _Deferred("compilation.analyzer")
