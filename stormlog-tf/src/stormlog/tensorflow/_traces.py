"""Record the graphs that tf.function traces, without standing in any traceback of the job's.

TensorFlow calls back when a graph is finished, and fetches a counter when it begins one that is
not part of another. It does neither on a cache hit.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from stormlog._plugins.kit.calls import CallHistory, Sessions
from stormlog._plugins.kit.collector import needed_for, when_imported
from stormlog.plugin import Collector, Compilation, is_user_file, user_location
from stormlog.tensorflow._signatures import ADVICE, KERAS_ADVICE, arguments_of

_WHAT = "tf.function's traces"
_TRACING = "tensorflow.python.eager.polymorphic_function.tracing_compilation"
_BUILDER = "_create_concrete_function"
# These trace anew for every dataset and every export, and the user can do nothing about it.
_BY_DESIGN = tuple(f"tensorflow.python.{name}." for name in ("data", "saved_model", "checkpoint"))
_KERAS_METHODS = (
    *("fit", "evaluate", "predict"),
    *("train_on_batch", "test_on_batch", "predict_on_batch"),
)


class _WatchedCounter:
    def __init__(self, counter: Any, fetched: Callable[[], None]) -> None:
        self.counter, self._fetched = counter, fetched

    def __getattr__(self, name: str) -> Any:
        self._fetched()
        return getattr(self.counter, name)


class Traces(Collector):
    def __init__(self) -> None:
        self._history = CallHistory()
        self._sessions = Sessions()
        self._thread = threading.local()
        self._tracing: Any = None

    def start(self) -> None:
        when_imported(self.sink, _TRACING, self._attach, _WHAT)

    @needed_for(_WHAT)
    def _attach(self, tracing: Any) -> None:
        callbacks = tracing.transform.CONCRETE_FUNCTION_CALLBACKS
        counter = tracing._graph_building_time_counter
        # Without it, no trace would be recognised, and nothing would say so.
        getattr(tracing, _BUILDER)
        self._counter = _WatchedCounter(counter, self.sink.guard(self._began))
        self._callback = self.sink.guard(self._finished)
        tracing._graph_building_time_counter = self._counter
        callbacks.append(self._callback)
        self._tracing = tracing

    def _began(self) -> None:
        # Under `tf.init_scope`, TensorFlow takes an inner trace for one of its own.
        if not any(frame.f_code.co_name == _BUILDER for frame in _frames()):
            self._thread.began_s = time.perf_counter()

    @needed_for(_WHAT)
    def _finished(self, graph: object) -> None:
        frames = list(_frames())
        builders = [frame for frame in frames if frame.f_code.co_name == _BUILDER]
        if len(builders) != 1 or self._tracing.ops.inside_function():
            return
        began_s = vars(self._thread).pop("began_s", None)
        if began_s is None or any(_module(frame).startswith(_BY_DESIGN) for frame in frames):
            return
        duration_s = time.perf_counter() - began_s
        names = builders[0].f_locals
        options = names["tracing_options"]
        subject, file, line = self._history.definition(options.python_function)
        library = not (file and is_user_file(file))
        location = user_location()
        method = _keras_method(frames) if library else None
        if method:
            subject = f"{subject} (Model.{method})"
        key = subject, file, line, location if library else None
        arguments = arguments_of(names["function_type"], self._history)
        # Of what each tf.function has one of, only this can be weakly referenced.
        cause, detail = self._history.compare(key, options.function_captures, arguments)
        cause = self._sessions.cause(key, cause)
        self.sink.emit(
            Compilation(
                subject=subject,
                duration_s=duration_s,
                location=location,
                defined_at=f"{file}:{line}" if file else subject,
                library=library,
                cause=cause,
                detail=detail,
                advice=(KERAS_ADVICE if method else ADVICE).get(cause or ""),
            )
        )

    def stop(self) -> None:
        if self._tracing is None:
            return
        with suppress(ValueError):
            self._tracing.transform.CONCRETE_FUNCTION_CALLBACKS.remove(self._callback)
        # A later wrapper that calls ours must stay. Ours does nothing by now.
        if self._tracing._graph_building_time_counter is self._counter:
            self._tracing._graph_building_time_counter = self._counter.counter


def _frames() -> Iterator[FrameType]:
    """From the caller's caller outwards, since a frame that listed itself would be a cycle."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _keras_method(frames: list[FrameType]) -> str | None:
    for frame in frames:
        if frame.f_code.co_name in _KERAS_METHODS and "keras" in _module(frame):
            return frame.f_code.co_name
    return None
