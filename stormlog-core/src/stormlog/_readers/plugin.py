"""The entry point. Every job loads it, so the readers are imported only when they are asked for."""

from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl
from stormlog._storage.foreign.reader import Reader


@hookimpl
def stormlog_readers() -> list[Reader]:
    from stormlog._readers import log, nvidia_smi, pprof, snapshot
    from stormlog._readers.bundles import read

    return [read.READER, snapshot.READER, pprof.READER, nvidia_smi.READER, log.READER]


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    if not recording.events(Imported):
        return []
    from stormlog._readers.findings import findings

    return list(findings(recording))
