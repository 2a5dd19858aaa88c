"""The built-in `ranks` analyzer: what shows only when a job's ranks are compared."""

from collections.abc import Iterator

from stormlog._analysis.ranks.collectives import communication_buffers
from stormlog._analysis.ranks.first_failure import first_failures
from stormlog._analysis.ranks.first_gpu import crowded_gpus
from stormlog._analysis.ranks.imbalance import imbalances
from stormlog._model.recording import Recording
from stormlog._model.records import Finding


def findings_in(recording: Recording) -> Iterator[Finding]:
    for analyzer in (first_failures, imbalances, crowded_gpus, communication_buffers):
        yield from analyzer(recording)
