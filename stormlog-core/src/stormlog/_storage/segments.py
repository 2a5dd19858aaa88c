"""Parse one writer's folder, keeping whatever is whole."""

import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import cattrs
import numpy as np
from numpy.typing import NDArray

from stormlog._storage.files import segments
from stormlog._storage.format import EVENTS, SAMPLES, Manifest, SeriesDeclared, converter

Floats = NDArray[np.float64]

_ATTEMPTS = 5


@attrs.define
class Part:
    """What one writer stored, on its own clock."""

    manifest: Manifest
    events: list[dict[str, Any]] = attrs.field(factory=list)
    samples: list[tuple[SeriesDeclared, Floats, Floats]] = attrs.field(factory=list)
    skipped: int = 0

    @property
    def end_s(self) -> float:
        sampled = (float(times.max()) for _, times, _ in self.samples)
        return max((*sampled, *(event["time_s"] for event in self.events)), default=0.0)


def read_part(folder: Path, manifest: Manifest) -> Part | None:
    """Segments that a keeper replaces meanwhile make it start over. None if it has been pooled."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return _read_part(folder, manifest)
        if not folder.exists():
            return None
    return _read_part(folder, manifest)


def _read_part(folder: Path, manifest: Manifest) -> Part:
    part = Part(manifest)
    declared: dict[float, SeriesDeclared] = {}
    for text in _whole_lines(folder, EVENTS, part):
        for line in text.splitlines():
            try:
                fields = json.loads(line)
                if not (isinstance(fields["kind"], str) and math.isfinite(fields["time_s"])):
                    raise ValueError
                if fields["kind"] == SeriesDeclared.kind:
                    series = converter.structure(fields, SeriesDeclared)
                    declared[series.id] = series
                else:
                    part.events.append(fields)
            except (ValueError, KeyError, TypeError, cattrs.BaseValidationError):
                part.skipped += 1

    chunks: dict[float, list[tuple[Floats, Floats]]] = defaultdict(list)
    for text in _whole_lines(folder, SAMPLES, part):
        rows = _parse_rows(text.partition(b"\n")[2], part)
        order = np.argsort(rows[:, 1], kind="stable")
        numbers, starts = np.unique(rows[order, 1], return_index=True)
        for number, chosen in zip(numbers, np.split(order, starts[1:]), strict=False):
            if number in declared:
                chunks[number].append((rows[chosen, 0], rows[chosen, 2]))
            else:
                part.skipped += len(chosen)
    while chunks:
        number, pieces = chunks.popitem()
        times, values = zip(*pieces, strict=True)
        part.samples.append((declared[number], np.concatenate(times), np.concatenate(values)))
    part.samples.sort(key=lambda sampled: sampled[0].id)
    return part


def _whole_lines(folder: Path, pattern: str, part: Part) -> Iterator[bytes]:
    for path in segments(folder, pattern):
        whole, newline, torn = path.read_bytes().rpartition(b"\n")
        part.skipped += bool(torn)
        yield whole + newline


def _parse_rows(text: bytes, part: Part) -> Floats:
    rows = np.empty((0, 3))
    if not text.strip():
        return rows
    with suppress(ValueError):
        rows = np.loadtxt(io.BytesIO(text), delimiter=",", ndmin=2, comments=None)
    if rows.shape[1] != 3 or not len(rows):
        rows = np.array([_parse_row(line) for line in text.splitlines() if line.strip()])
    whole = np.isfinite(rows).all(axis=1)
    part.skipped += int((~whole).sum())
    return rows[whole]


def _parse_row(line: bytes) -> tuple[float, float, float]:
    try:
        time_s, series, value = map(float, line.split(b","))
    except ValueError:
        return math.nan, math.nan, math.nan
    return time_s, series, value
