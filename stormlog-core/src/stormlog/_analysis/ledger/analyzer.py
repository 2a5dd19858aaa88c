"""The built-in `ledger` analyzer: what each accelerator's ledger shows."""

from collections.abc import Iterator

from stormlog._analysis.ledger.contention import other_processes, two_frameworks
from stormlog._analysis.ledger.fragmentation import short_of_room
from stormlog._analysis.ledger.hidden_memory import hidden_memory
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._model.recording import Recording
from stormlog._model.records import Finding


def findings_in(recording: Recording) -> Iterator[Finding]:
    for ledger in ledgers_of(recording):
        for analyzer in (hidden_memory, short_of_room, two_frameworks, other_processes):
            yield from analyzer(recording, ledger)
