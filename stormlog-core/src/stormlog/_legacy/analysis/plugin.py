"""The built-in `legacy` plugin, through which the engine opens 0.4's files.

Every job loads this module, so the rest is imported only when there is such a file.
"""

from stormlog._events import Imported
from stormlog._hookspecs import hookimpl
from stormlog._interfaces import Reader
from stormlog._legacy.formats.recognition import FORMAT_NAME, recognises
from stormlog._records import Finding
from stormlog._storage.input import Input
from stormlog._storage.recording import Recording


@hookimpl
def stormlog_readers() -> list[Reader]:
    return [Reader(name=f"{FORMAT_NAME} file", recognises=recognises, read=_read)]


def _read(source: Input) -> Recording:
    from stormlog._legacy.analysis.recordings import read

    return read(source)


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    if not any(read.format.startswith(FORMAT_NAME) for read in recording.events(Imported)):
        return []
    from stormlog._legacy.analysis.growth import in_brief_session

    return list(in_brief_session(recording))
