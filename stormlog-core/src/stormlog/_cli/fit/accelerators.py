"""All that a recorded job has taken on its fullest accelerator."""

from typing import NamedTuple

import numpy as np

from stormlog._analysis.ledger.process_usage import ProcessUsage, usages_of
from stormlog._analysis.peak.devices import device_use
from stormlog._analysis.timelines.hardware import hardware_of
from stormlog._model.recording import Recording
from stormlog._model.records import HOST


class Taken(NamedTuple):
    peak_bytes: int
    device: str
    # Whether the driver's figure was known, and so what lies outside the allocator is counted.
    has_context: bool = True


def fullest_accelerator(recording: Recording) -> Taken | None:
    found = []
    for hardware in hardware_of(recording):
        if hardware.name == HOST or not (use := device_use(recording, hardware)):
            continue
        usages = usages_of(recording, hardware)
        peak_bytes = use.peak_bytes or 0
        if use.allocated_bytes:
            # A pool that is taken at the start has the card's size, whatever the job needs.
            if not any(each.seen.preallocated for usage in usages for each in usage.allocators):
                peak_bytes = max(peak_bytes, use.reserved_bytes or 0)
            peak_bytes += _outside_allocators(usages)
        found.append(Taken(peak_bytes, use.name, any(usage.driver for usage in usages)))
    return max(found, default=None)


def _outside_allocators(usages: list[ProcessUsage]) -> int:
    """The contexts and libraries of the processes that were there at one time."""
    # The latest readings have all of the libraries, but one alone may be out of step.
    rests = [(u.span_s, np.median(u.rest.values[-5:])) for u in usages if u.rest]
    totals = (
        sum(rest for (start_s, end_s), rest in rests if start_s <= time_s <= end_s)
        for (time_s, _), _ in rests
    )
    return int(max(totals, default=0))
