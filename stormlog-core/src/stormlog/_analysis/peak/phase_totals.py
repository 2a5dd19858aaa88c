"""Each process's runs of each phase, added up. A long recording has millions of such events."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import cattrs

from stormlog._model.events import PhaseRuns
from stormlog._model.format import converter
from stormlog._model.recording import Recording, Source

_made: WeakKeyDictionary[Recording, list[PhaseRuns]] = WeakKeyDictionary()


def phase_totals(recording: Recording) -> list[PhaseRuns]:
    """In order of appearance, each at the time of its last run. A phase may have several."""
    if recording not in _made:
        try:
            _made[recording] = list(_totals(recording))
        except (KeyError, TypeError, ArithmeticError, cattrs.BaseValidationError):
            # One by one, the damaged events are left out and counted.
            _made[recording] = recording.events(PhaseRuns)
    return _made[recording]


def _totals(recording: Recording) -> Iterator[PhaseRuns]:
    groups: dict[object, tuple[Source, list[dict[str, Any]]]] = {}
    for fields, source in recording._by_kind.get(PhaseRuns.kind, ()):
        key = id(source), tuple(fields["path"]), *[peak["device"] for peak in fields["peaks"]]
        groups.setdefault(key, (source, []))[1].append(fields)
    for source, group in groups.values():
        by_device = zip(*(fields["peaks"] for fields in group), strict=True)
        total = group[-1] | {
            "count": sum(fields["count"] for fields in group),
            "duration_s": sum(fields["duration_s"] for fields in group),
            "peaks": [max(peaks, key=itemgetter("peak_bytes", "exact")) for peaks in by_device],
        }
        yield attrs.evolve(converter.structure(total, PhaseRuns), process=source.process)
