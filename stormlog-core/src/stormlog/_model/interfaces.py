"""The classes that plugins hand to Stormlog, and the one that Stormlog hands to them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs

from stormlog._model.events import Event
from stormlog._model.records import Series

if TYPE_CHECKING:
    from stormlog._model.peak import PeakPart
    from stormlog._model.recording import Recording

Readings = Mapping[Series, float | None]


class Sink(Protocol):
    """A collector's way into the recording. Any thread may use it, and it never blocks."""

    def emit(self, event: Event) -> None:
        """Store an event."""

    def declare(self, event: Event) -> None:
        """Store a standing fact, such as a device, unless this process has already done so."""

    def step(self, source: Hashable) -> None:
        """Count a step of `source`. Two optimizers in one loop make one step, not two."""

    def trace(
        self,
        device: str,
        used_bytes: int,
        parts: Iterable[PeakPart],
        *,
        running: PeakPart | None = None,
        request: PeakPart | None = None,
        ago_s: float = 0.0,
        is_runner_up: bool = False,
    ) -> None:
        """Store what this process's memory on `device` was made of at a new high.

        `running` has the line that was running then, and `request` is one that failed. A
        runner-up is no new high, but the highest moment of the activity or line that is running.
        """

    def pids(self) -> Collection[int]:
        """The job's live processes. In the job, that may be this process alone."""

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        """Call back, guarded, on the job's thread once it has imported `name`, or if it has."""

    def watch_errors(self, cls: type[BaseException]) -> None:
        """Record errors of this class as out-of-memory errors, even if the job catches them.

        If the plugin has the hook `stormlog_out_of_memory`, that says which of them are.
        """

    def guard(self, callback: Callable[..., object]) -> Callable[..., None]:
        """Wrap a callback that the job will call, so that its errors are recorded, not raised.

        The wrapper returns None, and does nothing once the recording is over.
        """


class Collector:
    """Samples and events from one source. Override what you need.

    If `start` or `sample` raises or hangs, the collector is set aside and retried with back-off.
    """

    # A "job" collector runs in each of the job's Python processes. A "watcher" collector runs
    # once, outside the job, or in the calling process under `stormlog.record()`.
    runs_in: Literal["watcher", "job"] = "job"
    # Whether `sample` is quick and thread-safe enough to be called where a phase starts and ends.
    inline: bool = False
    # The least time between two samples, for figures that are costly or change slowly.
    every_s: float = 0.0
    # The functions of which one call is one pass through a model, so that growth inside it is no
    # leak. Each is a pattern for "file:function", with the file's path below site-packages.
    pass_functions: Collection[str] = ()
    # It only serves to explain the peak, so `--disable trace` leaves it out.
    traces: bool = False

    sink: Sink

    def start(self) -> None:
        """Get ready. `self.sink` is set by now. Never import a framework or open a device here."""

    def sample(self) -> Readings:
        """Read the current figures. Leave out, or give None for, what was not measured."""
        return {}

    def quick_sample(self) -> Readings:
        """What a phase needs of an `inline` collector: levels and marks, if they cost less."""
        return self.sample()

    def forked(self) -> None:
        """Called in the child after a fork, before its first sample."""

    def failed(self, error: BaseException) -> None:
        """Called with an exception that the job did not catch."""

    def out_of_memory(self, folder: Path) -> Path | None:
        """A request has failed. Return a file that you wrote in `folder`, or None. Be quick."""
        return None

    def stop(self) -> None:
        """Undo what `start` did. The process may live on."""


@attrs.frozen(kw_only=True)
class Exporter:
    """A format for `stormlog export --to NAME`. `write` is given the recording and a file."""

    name: str
    write: Callable[[Recording, Path], Any]
