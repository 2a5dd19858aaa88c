"""Entry points of the built-in analyzers. The watcher loads them before the job can start."""

from collections.abc import Iterable
from importlib import import_module

from stormlog._hookspecs import hookimpl
from stormlog._records import Finding
from stormlog._storage.recording import Recording


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = f"{__package__}.{module}"

    @hookimpl
    def stormlog_analyze(self, recording: Recording) -> Iterable[Finding]:
        return list(import_module(self._module).findings_in(recording))


ending = _Deferred("ending")
leak = _Deferred("leak")
phases = _Deferred("phases")
recompilation = _Deferred("recompilation")
