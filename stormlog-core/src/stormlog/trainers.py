"""For writing a callback that marks a trainer's steps and phases, and logs memory figures.

The state is the process's and not a callback's. So a callback pickles, and two mark as one does.
"""

import functools
import importlib
import os
import sys
from _thread import get_ident
from collections import defaultdict
from contextlib import suppress
from types import FunctionType
from typing import Any, TypeVar

from stormlog._base.lazy import is_installed
from stormlog._base.text import MIB
from stormlog._capture.api import phase
from stormlog._capture.gauge import read_now
from stormlog._capture.recorder import active
from stormlog._model import series_names
from stormlog._model.error_text import harmless_description
from stormlog._model.records import HOST
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process.free_threading import IS_FREE_THREADED
from stormlog._process.notices import notice
from stormlog._process.signal_handlers import contained
from stormlog._process.stacks import callers, calls_of

__all__ = [
    "FIGURES",
    "count_step",
    "enter",
    "figures",
    "guard_hooks",
    "leave",
    "move_first",
    "require",
]

T = TypeVar("T", bound=type)

FIGURES = (
    "memory/device_peak_mib",
    "memory/device_used_mib",
    "memory/host_peak_mib",
    "memory/host_used_mib",
)

_ON_HOST = (series_names.RSS, series_names.RSS_PEAK)
_ON_DEVICE = (series_names.ALLOCATED, series_names.ALLOCATED_PEAK)

# By thread, the phase that its trainer is in.
_phases: dict[int, "_TrainerPhase"] = {}
# By process and device. The job may reset a device's own mark.
_peaks: dict[int, dict[str, float]] = defaultdict(dict)
_failed_hooks: set[str] = set()


def require(module: str, title: str) -> Any:
    """Import a trainer's module, or say how to install its package."""
    if not is_installed(package := module.partition(".")[0]):
        raise ModuleNotFoundError(f"This needs {title}. Run `pip install {package}`.", name=package)
    return importlib.import_module(module)


def guard_hooks(cls: T) -> T:
    """Keep errors in a class's public methods out of the training loop, and print each once."""
    for name, hook in list(vars(cls).items()):
        if isinstance(hook, FunctionType) and not name.startswith("_"):
            guarded = contained(functools.partial(_warn, hook.__qualname__)).wrap(hook)
            setattr(cls, name, functools.update_wrapper(guarded, hook))
    return cls


def _warn(hook: str, error: BaseException) -> None:
    if hook not in _failed_hooks:
        _failed_hooks.add(hook)
        notice(f"{hook} failed ({harmless_description(error)}). Training goes on.")


def count_step() -> None:
    """Unlike `stormlog.step`, a step that a plugin sees too counts once."""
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
    known = zip(FIGURES, amounts, strict=True)
    return {name: round(amount / MIB, 1) for name, amount in known if amount is not None}


@functools.cache
def _outlast_resets() -> None:
    # The first reading attaches to the frameworks, and so to their resets.
    figures()
    before_each_reset(figures)


def move_first(callback: object, module: str, *, after: int = 0) -> None:
    """Move ahead of the loggers, which would otherwise be shown the logs before we add to them.

    A trainer does not tell a callback of its list, but the caller in `module` has `.callbacks`.
    To move an item forward does not disturb the loop that is at it.
    """
    for frame in callers(sys._getframe(1)):
        if frame.f_globals.get("__name__") == module:
            callbacks = frame.f_locals["self"].callbacks
            for index, other in enumerate(callbacks):
                if other is callback and index > after:
                    callbacks.insert(after, callbacks.pop(index))
            return


def enter(name: str, function: str | None = None) -> None:
    """Be in the phase `name`, but no longer than the calling function of that name runs."""
    _outlast_resets()
    current = _phases.get(get_ident())
    if not active or (current and current.name == name):
        return
    leave()
    _TrainerPhase(name, function).__enter__()
    for recorder in active:
        if _end_abandoned not in recorder.sampler.observers:
            recorder.sampler.observers.append(_end_abandoned)


def leave(name: str | None = None) -> None:
    """End the current phase, or only one of this name."""
    current = _phases.get(get_ident())
    if current and name in (None, current.name):
        current.__exit__()


class _TrainerPhase(phase):
    """Some trainers call no hook after an exception, so this watches their call."""

    def __init__(self, name: str, function: str | None) -> None:
        super().__init__(name)
        self.name, self._thread, self._is_over = name, get_ident(), False
        # Not the frame itself, which would keep the model alive.
        calls = ((id(frame), frame.f_code) for frame in callers(sys._getframe(1)))
        self._call = next((call for call in calls if call[1].co_name == function), None)

    def __enter__(self) -> None:
        super().__enter__()
        self._opened = self._openings()
        _phases[self._thread] = self

    def _is_abandoned(self) -> bool:
        if self._is_over or self._call is None or IS_FREE_THREADED:
            return self._is_over
        return self._call not in (call[:2] for call in calls_of(self._thread))

    def end(self) -> None:
        """Any thread may call this."""
        self._is_over = True
        if _phases.get(self._thread) is self:
            _phases.pop(self._thread, None)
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
    for current in list(_phases.values()):
        if current._is_abandoned():
            current.end()
