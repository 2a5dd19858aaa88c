"""A recording in memory: what analyzers and exporters are given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import cattrs

from stormlog._model.events import Event
from stormlog._model.format import Manifest, Placement, converter_for
from stormlog._model.records import Process, Series

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

E = TypeVar("E", bound=Event)
K = TypeVar("K")
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@attrs.frozen(kw_only=True, eq=False)
class Timeline:
    """The readings of one series, in time order. There is at least one.

    A value that does not change is stored about once a second, so each holds until the next.
    """

    series: Series
    plugin: str | None
    host: str
    # None if the series describes a whole device.
    process: Process | None
    times_s: NDArray[np.float64]
    values: NDArray[np.float64]

    def at(self, time_s: float) -> float | None:
        """The latest reading by then, or None before the first."""
        index = int(self.times_s.searchsorted(time_s, side="right")) - 1
        return float(self.values[index]) if index >= 0 else None

    @property
    def peak(self) -> float:
        return float(self.values.max())

    @property
    def last(self) -> float:
        return float(self.values[-1])


@attrs.frozen(kw_only=True)
class Source:
    """One writer's part in a recording."""

    manifest: Manifest
    # None for the watcher, which is no part of the job.
    process: Process | None
    start_s: float
    end_s: float
    closed: bool


@attrs.define(kw_only=True, eq=False, repr=False)
class Recording:
    """Everything that was recorded of one run. Times are seconds since its start."""

    path: Path
    command: str
    started_unix_s: float
    duration_s: float
    processes: list[Process]
    # Torn or damaged records, which were left out.
    skipped_records: int
    _sources: list[Source]
    _timelines: list[Timeline]
    _events: list[tuple[dict[str, Any], Source]]
    # Each rank's own process, and how far the clocks that were corrected had been ahead.
    _places: dict[Process, Placement] = attrs.field(factory=dict)
    _clocks_ahead_s: dict[str, float] = attrs.field(factory=dict)
    # The files that were left out as a whole, each with the reason.
    _unread: list[str] = attrs.field(factory=list)
    _by_kind: dict[str, list[tuple[dict[str, Any], Source]]] = attrs.field(init=False)
    _by_name: dict[str, list[Timeline]] = attrs.field(init=False)
    _by_process: dict[Process | None, list[Timeline]] = attrs.field(init=False)
    _sources_of: dict[Process | None, list[Source]] = attrs.field(init=False)
    _events_of: dict[type, dict[Process | None, list[Any]]] = attrs.field(init=False, factory=dict)
    _by_class: dict[type, list[tuple[Any, Source]]] = attrs.field(init=False, factory=dict)
    _computed: dict[str, Any] = attrs.field(init=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        self._by_kind = grouped(self._events, lambda pair: pair[0]["kind"])
        self._by_name = grouped(self._timelines, lambda timeline: timeline.series.name)
        self._by_process = grouped(self._timelines, lambda timeline: timeline.process)
        self._sources_of = grouped(self._sources, lambda source: source.process)

    def __repr__(self) -> str:
        return f"<Recording of {self.command!r} in {str(self.path)!r}>"

    def timelines(
        self, name: str | None = None, *, device: str | None = None, process: Process | None = None
    ) -> list[Timeline]:
        """The timelines that match all that is given."""
        if process is not None:
            found = self._by_process.get(process, [])
        else:
            found = self._timelines if name is None else self._by_name.get(name, [])
        return [
            t for t in found if name in (None, t.series.name) and device in (None, t.series.device)
        ]

    def timeline(
        self, name: str, *, device: str | None = None, process: Process | None = None
    ) -> Timeline | None:
        """The first timeline that matches, if any does."""
        return next(iter(self.timelines(name, device=device, process=process)), None)

    def events(self, cls: type[E], *, process: Process | None = None) -> list[E]:
        """The events of one class, in time order."""
        if process is None:
            return [event for event, _ in self._sourced(cls)]
        if cls not in self._events_of:
            self._events_of[cls] = grouped(self.events(cls), lambda event: event.process)
        return list(self._events_of[cls].get(process, ()))

    def _sourced(self, cls: type[E]) -> list[tuple[E, Source]]:
        if cls not in self._by_class:
            self._by_class[cls] = list(self._structure(cls))
        return self._by_class[cls]

    def _structure(self, cls: type[E]) -> Iterator[tuple[E, Source]]:
        for fields, source in self._by_kind.get(cls.kind, ()):
            try:
                event = converter_for(cls).structure(fields, cls)
            except cattrs.BaseValidationError:
                self.skipped_records += 1
            else:
                yield attrs.evolve(event, process=source.process), source


def per_recording(compute: Callable[[Recording], T]) -> Callable[[Recording], T]:
    """Compute once for each recording, which several analyzers then share."""

    def cached(recording: Recording) -> T:
        # By name, so that a recording can still be pickled.
        if (name := compute.__qualname__) not in recording._computed:
            recording._computed[name] = compute(recording)
        return recording._computed[name]  # type: ignore[no-any-return]

    return cached
