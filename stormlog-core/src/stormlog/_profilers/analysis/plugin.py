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

# The analyzers have enough to judge a longer session by the second.
_BRIEF_S = 30.0


@hookimpl
def stormlog_readers() -> list[Reader]:
    return [Reader(name=f"{FORMAT_NAME} file", recognises=recognises, read=_read)]


def _read(source: Input) -> Recording:
    from stormlog._profilers.analysis.recordings import read

    return read(source)


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    """The leaks and drifts of a brief session that show only when it is judged by the sample."""
    is_ours = any(read.format.startswith(FORMAT_NAME) for read in recording.events(Imported))
    if not is_ours or recording.duration_s > _BRIEF_S:
        return []
    from stormlog._analysis.leak import analyzer, by_sample
    from stormlog._analysis.ledger import analyzer as ledger_analyzer
    from stormlog._profilers.analysis.gaps import large_drifts

    by_second = (*analyzer.findings_in(recording), *ledger_analyzer.findings_in(recording))
    known = {(finding.kind, finding.process, finding.device) for finding in by_second}
    found = (*by_sample.leaks_by_sample(recording), *large_drifts(recording))
    return [one for one in found if (one.kind, one.process, one.device) not in known]
