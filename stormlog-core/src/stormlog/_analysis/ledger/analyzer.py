"""The built-in `ledger` plugin: the analyzers that read each accelerator's ledger."""

from collections.abc import Iterator

from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    if not (
        recording.timelines(series_names.ALLOCATED) or recording.timelines(series_names.DRIVER)
    ):
        return
    # Not at the top: these need numpy, and the watcher loads the analyzers before the job starts.
    from stormlog._analysis.ledger.contention import other_processes, two_frameworks
    from stormlog._analysis.ledger.fragmentation import short_of_room
    from stormlog._analysis.ledger.hidden_memory import hidden_memory
    from stormlog._analysis.ledger.ledger import ledgers_of

    for ledger in ledgers_of(recording):
        for analyzer in (hidden_memory, short_of_room, two_frameworks, other_processes):
            yield from analyzer(recording, ledger)
