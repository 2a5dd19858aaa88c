"""The built-in `ranks` plugin: what shows only when a job's ranks are compared."""

from collections.abc import Iterator

from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.hookspecs import hookimpl


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    if not recording._places:
        return
    # Not at the top: these need numpy, and the watcher loads the analyzers before the job starts.
    from stormlog._analysis.ranks.collectives import communication_buffers
    from stormlog._analysis.ranks.first_failure import first_failures
    from stormlog._analysis.ranks.first_gpu import crowded_gpus
    from stormlog._analysis.ranks.imbalance import imbalances

    yield from first_failures(recording)
    yield from imbalances(recording)
    if recording.timelines(series_names.ALLOCATED) or recording.timelines(series_names.DRIVER):
        yield from crowded_gpus(recording)
        yield from communication_buffers(recording)
