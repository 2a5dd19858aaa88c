"""How far memory rises above its start within a block."""

import attrs

from stormlog import _series
from stormlog._capture.fork_warning import excuse_own_threads
from stormlog._capture.phases import Phases
from stormlog._escalation.escalator import levels_in
from stormlog._guards.readings import read, release_free_heap
from stormlog._records import HOST

excuse_own_threads()


@attrs.frozen(kw_only=True)
class Rise:
    device: str
    bytes: int
    # It set a new high-water mark. Otherwise it was sampled, and may have been higher.
    exact: bool


class Rises:
    """A `with` block, after which each device that was read is in `by_device`."""

    def __init__(self) -> None:
        self.by_device: dict[str, Rise] = {}
        # Whoever sets a limit has asked for the peak, so the search is never cut short.
        self._phases = Phases(read, lambda event: None, fast_share=1.0)

    def __enter__(self) -> None:
        # The first reading loads the plugins, and leaves free pages of its own.
        read()
        release_free_heap()
        self._phase = self._phases.enter(())

    def __exit__(self, *exception: object) -> None:
        last = self._phases.exit(self._phase)
        self._phases.close()
        starts = levels_in(self._phase.at_entry, (_series.RSS,))
        peaks = dict(self._phase.peaks)
        for series, value in last.items():
            # An allocator that began within the block has a mark that is all the block's own.
            if series.name == _series.ALLOCATED_PEAK and series.device not in starts and value:
                peaks[series.device] = max((value, True), peaks.get(series.device, (0, False)))
        for device, (peak, exact) in peaks.items():
            rise = max(int(peak - starts.get(device, 0)), 0)
            self.by_device[device] = Rise(device=device, bytes=rise, exact=exact)

    def main(self) -> Rise | None:
        """That of the accelerator which rose most, or the host's if none rose."""
        used = [rise for rise in self.by_device.values() if rise.device != HOST and rise.bytes]
        return max(used, key=lambda rise: rise.bytes, default=self.by_device.get(HOST))
