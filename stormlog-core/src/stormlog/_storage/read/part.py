"""Parse one writer's folder, keeping whatever is whole."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import cattrs
import numpy as np

from stormlog._model import series_names
from stormlog._model.format import EVENTS, LONGEST_S, SAMPLES, Manifest, SeriesDeclared, converter
from stormlog._storage.foreign.input import decoded, too_large
from stormlog._storage.foreign.parsing import parse_json
from stormlog._storage.read.sample_rows import Floats, parse_samples
from stormlog._storage.segments import segments

LARGEST_SEGMENT_BYTES = 2**30
_ATTEMPTS = 5
_ANALYSED = {name for constant, name in vars(series_names).items() if constant.isupper()}


@attrs.define
class Part:
    """What one writer stored, on its own clock."""

    manifest: Manifest
    events: list[dict[str, Any]] = attrs.field(factory=list)
    samples: list[tuple[SeriesDeclared, Floats, Floats]] = attrs.field(factory=list)
    skipped: int = 0
    # For each file of which nothing could be read: its name, and why.
    unread: list[str] = attrs.field(factory=list)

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
    for path in segments(folder, EVENTS):
        *lines, torn = decoded(_content(path)).split("\n")
        part.skipped += bool(torn)
        for fields in _parse_lines(list(filter(str.strip, lines))):
            try:
                if not (isinstance(fields["kind"], str) and abs(fields["time_s"]) < LONGEST_S):
                    raise ValueError
                if fields["kind"] == SeriesDeclared.kind:
                    series = converter.structure(fields, SeriesDeclared)
                    declared[series.id] = series
                else:
                    part.events.append(fields)
            except (ValueError, KeyError, TypeError, cattrs.BaseValidationError):
                part.skipped += 1

    # We compute nothing with a plugin's own series, which may be a loss that has diverged.
    unbounded = [number for number, one in declared.items() if one.series.name not in _ANALYSED]
    chunks: dict[float, list[tuple[Floats, Floats]]] = defaultdict(list)
    for path in segments(folder, SAMPLES):
        try:
            rows, skipped = parse_samples(_content(path), unbounded)
        except ValueError as error:
            part.unread.append(f"{folder.name}/{path.name} ({error})")
            continue
        part.skipped += skipped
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


def _content(path: Path) -> bytes:
    if (size_bytes := path.stat().st_size) > LARGEST_SEGMENT_BYTES:
        raise too_large(path, LARGEST_SEGMENT_BYTES, "one file of a recording")
    # A pipe or a device has no size either, and may never end.
    return path.read_bytes() if size_bytes else b""


def _parse_lines(lines: list[str]) -> list[Any]:
    """None for a damaged line. As one array they share their keys, which halves time and memory."""
    with suppress(ValueError):
        if len(records := parse_json(f"[{','.join(lines)}]")) == len(lines):
            return list(records)
    return list(map(_parse_line, lines))


def _parse_line(line: str) -> Any:
    with suppress(ValueError):
        return parse_json(line)
