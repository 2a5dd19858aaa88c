"""The built-in `numpy` plugin: what NumPy, pandas, Arrow, Pillow and Python's buffers hold."""

from typing import Any

from stormlog._builtin.buffers.arrays import Buffers
from stormlog._builtin.buffers.images import Images
from stormlog._builtin.buffers.tables import Tables
from stormlog._model.events import Advice
from stormlog._model.inspectors import Inspector
from stormlog._model.interfaces import Collector
from stormlog._plugins.hookspecs import hookimpl


class FailedArrays(Collector):
    every_s = 60.0

    def start(self) -> None:
        for core in ("_core", "core"):
            self.sink.when_imported(f"numpy.{core}._exceptions", self._attach)

    def _attach(self, exceptions: Any) -> None:
        if cls := vars(exceptions).get("_ArrayMemoryError"):
            self.sink.watch_errors(cls)


@hookimpl
def stormlog_collectors() -> list[Collector]:
    return [FailedArrays()]


@hookimpl
def stormlog_inspectors() -> list[Inspector]:
    return [Buffers(), Tables(), Images()]


@hookimpl
def stormlog_advice() -> list[Advice]:
    copying = {
        "numpy": "Use .copy().",
        "pyarrow": "Choose its rows with .take().",
        "pandas": "Choose its rows with .take(), since .copy() still shares Arrow's strings.",
    }
    return [Advice(packages=(name,), cause="view", text=text) for name, text in copying.items()]
