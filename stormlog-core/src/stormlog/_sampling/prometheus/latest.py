"""How a recorder's latest figures reach the watcher: a small file on the local disk for each."""

import math
from contextlib import suppress
from json import dumps, loads  # the job may patch `json.dumps`
from pathlib import Path

import attrs

from stormlog._model.format import converter
from stormlog._model.interfaces import Readings
from stormlog._model.records import Series
from stormlog._process.originals import os
from stormlog._sampling.sampler import Sampler
from stormlog._storage.write.atomic import write_atomically

_POST_EVERY_S = 1.0
# A figure that is no longer read is unknown. The costliest are read about once a minute.
_STALE_S = 120.0


@attrs.frozen(kw_only=True)
class Figures:
    rank: int | None
    readings: list[tuple[Series, float]]
    capacities: dict[str, int]
    # Whether each plugin's collectors all work.
    health: dict[str, bool]


class Latest:
    """An observer that remembers each series' last reading."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._readings: dict[Series, tuple[float, float]] = {}

    def __call__(self, time_s: float, readings: Readings) -> None:
        recent = {s: read for s, read in self._readings.items() if time_s - read[0] < _STALE_S}
        # Replaced whole, since another thread reads it.
        self._readings = recent | {
            series: (time_s, float(value))
            for series, value in readings.items()
            if value is not None and math.isfinite(value)
        }

    def figures(self) -> Figures:
        return Figures(
            rank=self._sampler.writer.manifest.rank,
            readings=[(series, value) for series, (_, value) in self._readings.items()],
            capacities=dict(self._sampler.capacities),
            health=self._sampler.health(),
        )


class Poster:
    """The recorder's observer."""

    def __init__(self, sampler: Sampler, folder: str) -> None:
        self._sampler, self._folder = sampler, folder
        self._pid = 0

    def __call__(self, time_s: float, readings: Readings) -> None:
        if self._pid != os.getpid():
            self._pid, self._latest, self._due_s = os.getpid(), Latest(self._sampler), 0.0
        self._latest(time_s, readings)
        if time_s >= self._due_s or self._sampler.stopping.is_set:
            self._due_s = time_s + _POST_EVERY_S
            path = os.path.join(self._folder, str(self._pid))
            # On another host, or after the watcher's end, there is no folder.
            with suppress(OSError):
                figures = dumps(converter.unstructure(self._latest.figures()))
                write_atomically(path, figures.encode())


def posted(folder: Path) -> dict[int, Figures]:
    found = {}
    for name in filter(str.isdecimal, os.listdir(folder)):
        with suppress(OSError, ValueError):
            found[int(name)] = converter.structure(loads((folder / name).read_bytes()), Figures)
    return found
