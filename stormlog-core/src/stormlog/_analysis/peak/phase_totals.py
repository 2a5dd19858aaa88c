"""Each process's runs of each phase, added up. A long recording has millions of such events."""

from collections.abc import Iterator

import attrs
import cattrs

from stormlog._model.events import PhaseRuns
from stormlog._model.format import converter
from stormlog._model.recording import Recording, Source, grouped, per_recording
from stormlog._storage.segments import Fields
from stormlog._storage.totals import total_of


@per_recording
def phase_totals(recording: Recording) -> list[PhaseRuns]:
    """In order of appearance, each at the time of its last run. A phase may have several."""
    try:
        return list(_totals(recording))
    except (KeyError, TypeError, ArithmeticError, cattrs.BaseValidationError):
        # One by one, the damaged events are left out and counted.
        return recording.events(PhaseRuns)


def _totals(recording: Recording) -> Iterator[PhaseRuns]:
    def key(pair: tuple[Fields, Source]) -> object:
        fields, source = pair
        return id(source), tuple(fields["path"]), *[peak["device"] for peak in fields["peaks"]]

    for group in grouped(recording._by_kind.get(PhaseRuns.kind, ()), key).values():
        total = converter.structure(total_of([fields for fields, _ in group]), PhaseRuns)
        yield attrs.evolve(total, process=group[0][1].process)
