"""The entry point. Every job loads it, so the readers are imported only when they are asked for."""

from stormlog._events import Imported
from stormlog._hookspecs import hookimpl
from stormlog._interfaces import Reader
from stormlog._records import Finding
from stormlog._storage.recording import Recording


@hookimpl
def stormlog_readers() -> list[Reader]:
    from stormlog._readers import bundle, log, nvidia_smi, pprof, snapshot

    return [bundle.READER, snapshot.READER, pprof.READER, nvidia_smi.READER, log.READER]


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    if not recording.events(Imported):
        return []
    from stormlog._readers.findings import findings

    return list(findings(recording))
