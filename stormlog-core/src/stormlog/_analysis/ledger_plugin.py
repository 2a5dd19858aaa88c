"""The built-in `ledger` plugin: the analyzers that read each accelerator's ledger."""

from collections.abc import Iterator

from stormlog import _series
from stormlog._hookspecs import hookimpl
from stormlog._records import Finding
from stormlog._storage.recording import Recording


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    if not (recording.timelines(_series.ALLOCATED) or recording.timelines(_series.DRIVER)):
        return
    # Not at the top: these need numpy, and the watcher loads the analyzers before the job starts.
    from stormlog._analysis.contention import other_processes, two_frameworks
    from stormlog._analysis.fragmentation import short_of_room
    from stormlog._analysis.hidden_memory import hidden_memory
    from stormlog._analysis.ledger import ledgers_of

    for ledger in ledgers_of(recording):
        for analyzer in (hidden_memory, short_of_room, two_frameworks, other_processes):
            yield from analyzer(recording, ledger)
