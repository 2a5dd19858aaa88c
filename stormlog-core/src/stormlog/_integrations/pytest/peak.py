"""How far memory rises above its start within a block."""

import attrs

from stormlog._capture.gauge import read_now
from stormlog._integrations.pytest.outside_sampler import OutsideSampler
from stormlog._model import series_names
from stormlog._model.interfaces import Readings
from stormlog._model.records import HOST, Series
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process.fork_warning import excuse_own_threads
from stormlog._process.host.heap import release_free_heap
from stormlog._sampling.levels import levels_in
from stormlog._sampling.phases import Phases

excuse_own_threads()

_MARKS = (series_names.RSS_PEAK, series_names.ALLOCATED_PEAK)
_ALLOCATORS = (series_names.ALLOCATED, series_names.ALLOCATED_PEAK)
# A framework's pool on the host keeps its pages, so their reuse shows only in its own counters.
_POOL = "pool"
_AS_A_DEVICE = {
    Series(series_names.POOLED): Series(series_names.ALLOCATED, _POOL),
    Series(series_names.POOLED_PEAK, kind="peak"): Series(
        series_names.ALLOCATED_PEAK, _POOL, kind="peak"
    ),
}
_outside = OutsideSampler()


def _read() -> Readings:
    return {
        _AS_A_DEVICE.get(series, series): value
        for series, value in read_now(every_plugin=True).items()
        # TensorFlow can count its part of the host, which is in the process's figure already.
        if series.device != HOST or series.name not in _ALLOCATORS
    }


@attrs.frozen(kw_only=True)
class Rise:
    device: str
    bytes: int
    # It set a new high-water mark. Otherwise it was sampled, and may have been higher.
    exact: bool
    # The most that a spike between two samples can have been, if that is known.
    most_bytes: int | None


class Rises:
    """A `with` block, after which each device that was read is in `by_device`."""

    def __init__(self) -> None:
        self.by_device: dict[str, Rise] = {}
        # Whoever sets a limit has asked for the peak, so the search is never cut short.
        self._phases = Phases(_read, lambda event: None, fast_share=1.0)
        self._marks: dict[str, float] = {}
        self._is_open = False

    def __enter__(self) -> None:
        # The first reading loads the plugins, and leaves free pages of its own.
        _read()
        release_free_heap()
        _outside.begin()
        self._phase = self._phases.enter(())
        self._is_open = True
        before_each_reset(self._keep_marks)

    def _keep_marks(self, readings: Readings | None = None) -> None:
        """After a reset, the last mark alone is no bound on what came before."""
        for series, value in (readings or _read()).items() if self._is_open else ():
            if series.name in _MARKS and value is not None:
                self._marks[series.device] = max(value, self._marks.get(series.device, 0))

    def __exit__(self, *exception: object) -> None:
        self._keep_marks(self._phases.exit(self._phase))
        self._is_open = False
        self._phases.close()
        from_outside = _outside.end()
        starts = levels_in(self._phase.at_entry)
        for device, (peak, exact) in self._phase.peaks.items():
            most = self._marks.get(device)
            if most and device not in starts:
                # An allocator that began within the block has a mark that is all the block's own.
                peak, exact = most, True
            elif device == HOST and from_outside and not exact:
                # Pages take time to touch, so only a small spike fits between its samples.
                peak = most = max(peak, from_outside)
            start = starts.get(device, 0)
            self.by_device[device] = Rise(
                device=device,
                bytes=max(int(peak - start), 0),
                exact=exact,
                most_bytes=None if most is None else int(most - start),
            )
        pool, host = self.by_device.pop(_POOL, None), self.by_device.get(HOST)
        # It counts whole chunks, which are less than twice what was asked for.
        if pool and host and pool.bytes // 2 > host.bytes:
            self.by_device[HOST] = attrs.evolve(
                pool, device=HOST, bytes=pool.bytes // 2, exact=False
            )

    def main(self) -> Rise | None:
        """That of the accelerator which rose most, or the host's if none rose."""
        used = [rise for rise in self.by_device.values() if rise.device != HOST and rise.bytes]
        return max(used, key=lambda rise: rise.bytes, default=self.by_device.get(HOST))
