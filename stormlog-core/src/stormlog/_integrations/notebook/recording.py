"""The recording of one cell, which is often over sooner than a job's first few samples."""

from functools import partial

from stormlog._base.text import MIB
from stormlog._capture.api import record
from stormlog._capture.gauge import read_now
from stormlog._capture.inspection import inspect
from stormlog._process.signal_handlers import contained
from stormlog._sampling.levels import levels_in
from stormlog._sampling.phases import Phases

_LEAST_KEPT_BYTES = 32 * MIB
_LEAST_SPIKE_BYTES = MIB


def levels() -> dict[str, float]:
    return levels_in(read_now())


class CellRecording(record):
    _job_name = "notebook"

    def begin(self) -> None:
        self.levels_before = levels()
        self.levels_after: dict[str, float] = {}
        self.__enter__()
        assert self._recorder
        sampler = self._recorder.sampler
        # A cell that is run again sets no new high-water mark, so it is sampled as a phase is.
        self._phases = Phases(partial(sampler.read_now, True), sampler.emit)
        self._whole = self._phases.enter(("cell",))

    def end(self, error: BaseException | None) -> None:
        try:
            with contained():
                self._store_last_figures(has_failed=error is not None)
        finally:
            self.__exit__(None, error, None)

    def _store_last_figures(self, *, has_failed: bool) -> None:
        self._phases.close()
        self._phases.exit(self._whole)
        before = self.levels_before
        after = self.levels_after = levels()
        # The phase is stored only where neither a mark nor the first or last sample has its peak.
        if any(
            not exact and peak > max(before.get(d, 0), after.get(d, 0)) + _LEAST_SPIKE_BYTES
            for d, (peak, exact) in self._whole.peaks.items()
        ):
            self._phases.flush()
        # A failure has a census of its own.
        if not has_failed and any(after[d] - before.get(d, 0) > _LEAST_KEPT_BYTES for d in after):
            inspect()
