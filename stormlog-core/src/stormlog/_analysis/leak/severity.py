"""How much a growth matters, and whether noise could have faked it."""

import numpy as np

from stormlog._analysis.leak.explanations import Explanation
from stormlog._analysis.leak.growths import UNFINISHED
from stormlog._analysis.leak.trend import may_be_a_tooth, values_during
from stormlog._analysis.status import ending_of
from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._model.growth import Growth
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import Severity

_MUCH_IN_A_DAY_BYTES = 1024 * MIB
# A rise this brief spans few teeth, and may be no more than one of them.
_BRIEF_S = 12.0
_SETTLES_AT = 2


def severity_of(
    recording: Recording, growth: Growth, timeline: Timeline, explanation: Explanation, died: bool
) -> Severity:
    share = growth.bytes / max(growth.start_bytes, 1)
    if died and share >= 0.05:
        return "high"
    # A short climb at the end of a long run that survived it is most likely a last evaluation.
    if growth.duration_s < 0.1 * (growth.end_s - timeline.times_s[0]) and growth.duration_s < 600:
        return "low"
    if growth.duration_s < _BRIEF_S and not explanation.gain and may_be_a_tooth(timeline, growth):
        return "low"
    if not explanation.is_held and _may_have_missed_the_troughs(recording, timeline, growth):
        return "low"
    if share >= 0.25 and growth.bytes >= 128 * MIB:
        return "high"
    if explanation.cause == "allocator_retention" and _is_settling(recording, timeline, growth):
        return "low"
    matters = share >= 0.05 or growth.bytes >= 256 * MIB or growth.bytes_per_s >= MIB
    # Of a job that goes on, the recording has only a part.
    goes_on = explanation.is_held and ending_of(recording).status in UNFINISHED
    matters |= goes_on and growth.bytes_per_s >= _MUCH_IN_A_DAY_BYTES / 86_400
    return "medium" if matters else "low"


def _may_have_missed_the_troughs(recording: Recording, timeline: Timeline, growth: Growth) -> bool:
    """The heap is read rarely. Meanwhile the resident size has fallen by more than it all."""
    resident = recording.timeline(series_names.ANONYMOUS, process=timeline.process)
    if timeline.series.name != series_names.HEAP_USED or not resident:
        return False
    levels = values_during(resident, growth)
    return bool((np.maximum.accumulate(levels) - levels).max(initial=0) > growth.bytes)


def _is_settling(recording: Recording, timeline: Timeline, growth: Growth) -> bool:
    """A heap takes a while to find room for a step's memory, and ends with a few times as much."""
    if not (used := recording.timeline(series_names.HEAP_USED, process=timeline.process)):
        return False
    levels = values_during(used, growth)
    return bool(len(levels) and growth.bytes < _SETTLES_AT * np.ptp(levels))
