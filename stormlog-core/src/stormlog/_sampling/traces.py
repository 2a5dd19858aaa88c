"""Turn traces of a peak into events. A climb takes many, so each part is described only once."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import attrs

from stormlog._model.events import Event
from stormlog._model.peak import PartSeen, PeakPart, PeakTraced, RunnerUpTraced, by_line
from stormlog._process.originals import time

_MOST_DETAILS = 96
# A roll-up keeps only the descriptions that its own highest traces need.
_DESCRIBE_AGAIN_S = 120.0
# What a process may describe in that time, in full and in all.
_MOST_DETAILED, _MOST_DESCRIBED = 768, 1536
_LEAST_DETAILED_SHARE, _LEAST_SHARE = 0.002, 0.0002


class Traces:
    def __init__(self, steps: Callable[[float], int]) -> None:
        self._steps, self._numbers = steps, count(1)
        self._ids: dict[PeakPart, int] = {}
        self._described_s = time.monotonic()

    def events(
        self,
        device: str,
        used_bytes: int,
        parts: Iterable[PeakPart],
        *,
        running: PeakPart | None = None,
        request: PeakPart | None = None,
        ago_s: float = 0.0,
        is_runner_up: bool = False,
        **fields: Any,
    ) -> list[Event]:
        # First, since the job goes on stepping.
        step = self._steps(ago_s) + 1
        events: list[Event] = []
        if time.monotonic() > self._described_s + _DESCRIBE_AGAIN_S:
            self._ids, self._described_s = {}, time.monotonic()

        def id_of(part: PeakPart) -> int:
            if part not in self._ids:
                self._ids[part] = number = next(self._numbers)
                events.append(PartSeen(id=number, part=part))
            return self._ids[part]

        sizes = self._sizes(parts, used_bytes)
        traced = (RunnerUpTraced if is_runner_up else PeakTraced)(
            device=device,
            bytes=used_bytes,
            sizes=tuple((id_of(part), size) for part, size in sizes if self._may_describe(part)),
            ago_s=round(ago_s, 3),
            step=step,
            running=id_of(_origin(running)) if running and self._may_describe(running) else None,
            request=(id_of(_origin(request)), request.bytes) if request else None,
            **fields,
        )
        return [*events, traced]

    def _may_describe(self, part: PeakPart) -> bool:
        return len(self._ids) < _MOST_DESCRIBED or part in self._ids

    def _sizes(self, parts: Iterable[PeakPart], used_bytes: int) -> list[tuple[PeakPart, int]]:
        """The largest parts in full, and the rest added up by their line."""
        sizes: Counter[PeakPart] = Counter()
        for part in parts:
            sizes[_origin(part)] += part.bytes
        detailed = set(heapq.nlargest(_MOST_DETAILS, sizes, key=sizes.__getitem__))
        for part, size in list(sizes.items()):
            has_room = part in self._ids or len(self._ids) < _MOST_DETAILED
            if not (part in detailed and has_room and size >= _LEAST_DETAILED_SHARE * used_bytes):
                sizes[part] -= size
                sizes[by_line(part)] += size
        # Given a count, `most_common` would import a module, and might get one of the job's.
        largest = sizes.most_common()[: 2 * _MOST_DETAILS]
        return [(part, size) for part, size in largest if size > _LEAST_SHARE * used_bytes]


def _origin(part: PeakPart) -> PeakPart:
    return attrs.evolve(part, bytes=0) if part.bytes else part
