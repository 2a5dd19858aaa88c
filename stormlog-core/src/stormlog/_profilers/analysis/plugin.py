"""The built-in `legacy` plugin, through which the engine opens 0.4's files.

Every job loads this module, so the rest is imported only when there is such a file.
"""

from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl
from stormlog._profilers.formats.recognition import FORMAT_NAME, recognises
from stormlog._storage.foreign.input import Input
from stormlog._storage.foreign.reader import Reader


@hookimpl
def stormlog_readers() -> list[Reader]:
    return [Reader(name=f"{FORMAT_NAME} file", recognises=recognises, read=_read)]


def _read(source: Input) -> Recording:
    from stormlog._profilers.analysis.recordings import read

    return read(source)


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    if not any(read.format.startswith(FORMAT_NAME) for read in recording.events(Imported)):
        return []
    from stormlog._analysis.leak.by_sample import in_brief_session

    return list(in_brief_session(recording))
