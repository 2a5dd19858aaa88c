"""What the callbacks for training libraries share.

The state is the process's and not a callback's. So a callback pickles, and two mark as one does.
"""

import functools
import os
import sys
from _thread import get_ident
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar, cast

from stormlog._base.text import MIB
from stormlog._capture.api import phase
from stormlog._capture.gauge import read_now
from stormlog._capture.recorder import active
from stormlog._model import series_names
from stormlog._model.error_text import harmless_description
from stormlog._model.records import HOST
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process.notices import notice
from stormlog._process.signal_handlers import contained, is_from_signal_handler
from stormlog._process.stacks import calls_of

F = TypeVar("F", bound=Callable[..., None])

NAMES = (
    "memory/device_peak_mib",
    "memory/device_used_mib",
    "memory/host_peak_mib",
    "memory/host_used_mib",
)

_ON_HOST = (series_names.RSS, series_names.RSS_PEAK)
_ON_DEVICE = (series_names.ALLOCATED, series_names.ALLOCATED_PEAK)

# By thread, the phase that its trainer is in.
_stages: dict[int, "_Stage"] = {}
# By process and device. The job may reset a device's own mark.
_peaks: dict[int, dict[str, float]] = defaultdict(dict)
_failed_hooks: set[str] = set()


def harmless(hook: F) -> F:
    """Keep a failure of ours out of the training loop, and tell of it once."""

    @functools.wraps(hook)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            if hook.__qualname__ not in _failed_hooks:
                _failed_hooks.add(hook.__qualname__)
                notice(
                    f"{hook.__qualname__} failed ({harmless_description(error)}). Training goes on."
                )

    return cast(F, guarded)


def count_step() -> None:
    """As one more source beside the optimizers, so a step that both see counts once."""
    for recorder in active:
        recorder.sampler.on_step(__name__)


def figures() -> dict[str, float]:
    """What is in use and the process's peak so far, on the host and on its fullest accelerator."""
    peaks, levels = _peaks[os.getpid()], {}
    for series, value in read_now().items():
        level, mark = _ON_HOST if series.device == HOST else _ON_DEVICE
        if value is not None and series.pid is None and series.name in (level, mark):
            peaks[series.device] = max(value, peaks.get(series.device, value))
            if series.name == level:
                levels[series.device] = value
    fullest = max(sorted(levels.keys() - {HOST}), key=peaks.__getitem__, default="")
    amounts = (peaks.get(fullest), levels.get(fullest), peaks.get(HOST), levels.get(HOST))
    known = zip(NAMES, amounts, strict=True)
    return {name: round(amount / MIB, 1) for name, amount in known if amount is not None}


@functools.cache
def _outlast_resets() -> None:
    # The first reading attaches to the frameworks, and so to their resets.
    figures()
    before_each_reset(figures)


def go_first(callback: object, module: str, *, after: int = 0) -> None:
    """Move ahead of the loggers, which would otherwise be shown the logs before we add to them.

    Neither Keras nor Transformers tells a callback of its list, but the caller in `module` has it.
    To move an item forward does not disturb the loop that is at it.
    """
    for frame in _callers(sys._getframe(1)):
        if frame.f_globals.get("__name__") == module:
            callbacks = frame.f_locals["self"].callbacks
            for index, other in enumerate(callbacks):
                if other is callback and index > after:
                    callbacks.insert(after, callbacks.pop(index))
            return


def running(*functions: str) -> FrameType | None:
    """The innermost call on this thread to a function with one of these names."""
    return next((f for f in _callers(sys._getframe(1)) if f.f_code.co_name in functions), None)


def enter(name: str, *functions: str) -> None:
    """Be in the phase `name`, but no longer than the calling one of `functions` runs."""
    _outlast_resets()
    stage = _stages.get(get_ident())
    if not active or (stage and stage.name == name):
        return
    leave()
    _Stage(name, running(*functions)).__enter__()
    for recorder in active:
        if _end_abandoned not in recorder.sampler.observers:
            recorder.sampler.observers.append(_end_abandoned)


def leave(name: str | None = None) -> None:
    """End the current phase, or only one of this name."""
    stage = _stages.get(get_ident())
    if stage and name in (None, stage.name):
        stage.__exit__()


class _Stage(phase):
    """Keras and Transformers call no hook after an exception, so this watches their call."""

    def __init__(self, name: str, call: FrameType | None) -> None:
        super().__init__(name)
        self.name, self._thread, self._is_over = name, get_ident(), False
        # Not the frame itself, which would keep the model alive.
        self._call = call and (id(call), call.f_code)

    def __enter__(self) -> None:
        super().__enter__()
        self._opened = self._openings()
        _stages[self._thread] = self

    def _is_abandoned(self) -> bool:
        if self._is_over or self._call is None:
            return self._is_over
        return self._call not in (call[:2] for call in calls_of(self._thread))

    def end(self) -> None:
        """Any thread may call this."""
        self._is_over = True
        if _stages.get(self._thread) is self:
            _stages.pop(self._thread, None)
        with suppress(IndexError):
            while True:
                phases, opened = self._opened.pop()
                phases.exit(opened)

    def __exit__(self, *exception: object) -> None:
        with contained():
            self.end()
        super().__exit__()


def _end_abandoned(time_s: float, readings: object) -> None:
    """Runs with each sample."""
    for stage in list(_stages.values()):
        if stage._is_abandoned():
            stage.end()


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
