"""Line the ranks up in time, and find the one whose memory rose first."""

from collections import Counter
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any

from stormlog._analysis.ranks.presence import LARGEST_WORLD
from stormlog._base.text import MIB
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.phases import Phases
from stormlog._profilers.formats.samples import Stream, streams_of

_LEAST_RISE_BYTES, _LEAST_RISE_SHARE = 64 * MIB, 0.1


@dataclass(frozen=True)
class _Rise:
    event: TelemetryEventV4
    aligned_ns: int
    bytes: int
    samples: int


def cross_rank_timeline(events: list[TelemetryEventV4], phases: Phases) -> dict[str, Any]:
    jobs = Counter(event.job_id for event in events)
    job_id = max(jobs, key=jobs.__getitem__, default=None)
    # Of a rank with several sessions or devices, the longest.
    own = streams_of(event for event in events if event.job_id == job_id)
    longest = {s.samples[0].rank: s for s in sorted(own, key=lambda s: len(s.samples))}
    streams = dict(sorted(longest.items()))
    world_size = max((stream.samples[0].world_size for stream in own), default=0)
    missing = [rank for rank in range(min(world_size, LARGEST_WORLD)) if rank not in streams]
    # Hosts' clocks differ, so each rank's first sample is taken as the same moment.
    starts_ns = {rank: stream.samples[0].timestamp_ns for rank, stream in streams.items()}
    offsets_ns = {rank: start - starts_ns[min(starts_ns)] for rank, start in starts_ns.items()}
    found = (_first_rise(stream, offsets_ns[rank]) for rank, stream in streams.items())
    rises = sorted(filter(None, found), key=lambda rise: (rise.aligned_ns, -rise.bytes))
    rises = rises if len(streams) > 1 else []
    onset_ns = rises[1].aligned_ns if len(rises) > 1 else None
    suspects = [rise for rise in rises if onset_ns is None or rise.aligned_ns <= onset_ns]
    notes = {
        "There are no samples to compare.": not streams,
        "Only one rank has samples, so none can be said to be first.": len(streams) == 1,
        f"Missing rank data for ranks: {', '.join(map(str, missing))}.": bool(missing),
        f"The events are of several jobs, and only {job_id} is shown.": len(jobs) > 1,
        "No rank's memory rose sharply.": len(streams) > 1 and not rises,
    }
    return {
        "job_id": job_id,
        "world_size": world_size,
        "participating_ranks": list(streams),
        "missing_ranks": missing,
        "rank_sample_counts": {str(rank): len(s.samples) for rank, s in streams.items()},
        "alignment_offsets_ns": {str(rank): offset for rank, offset in offsets_ns.items()},
        "cluster_onset_timestamp_ns": onset_ns,
        "first_cause_suspects": [
            _suspect(rise, onset_ns, len(suspects), bool(missing), phases) for rise in suspects
        ],
        "notes": [note for note, applies in notes.items() if applies],
    }


def _first_rise(stream: Stream, offset_ns: int) -> _Rise | None:
    pairs = zip(stream.samples, stream.counter("device_used_bytes"), stream.levels, strict=True)
    known = [(event, used or level or 0) for event, used, level in pairs if used or level]
    levels = [level for _, level in known]
    least = max(_LEAST_RISE_BYTES, _LEAST_RISE_SHARE * max(levels, default=0))
    climbing = (after > before for before, after in pairwise(levels))
    lengths = accumulate(climbing, lambda length, is_up: length + 1 if is_up else 0, initial=0)
    for index, length in enumerate(lengths):
        if length and (rise := levels[index] - levels[index - length]) >= least:
            event = known[index][0]
            return _Rise(event, event.timestamp_ns - offset_ns, rise, length)
    return None


def _suspect(
    rise: _Rise, onset_ns: int | None, supporting: int, is_partial: bool, phases: Phases
) -> dict[str, Any]:
    lead_ns = 0 if onset_ns is None else onset_ns - rise.aligned_ns
    is_clear = lead_ns >= max(rise.event.sampling_interval_ms * 10**6, 1)
    phase = phases.of(rise.event)
    return {
        "rank": rise.event.rank,
        "first_spike_timestamp_ns": rise.event.timestamp_ns,
        "aligned_first_spike_timestamp_ns": rise.aligned_ns,
        "peak_delta_bytes": rise.bytes,
        "spike_window_samples": rise.samples,
        "lead_over_cluster_onset_ns": lead_ns,
        "confidence": "low" if is_partial or not lead_ns else "high" if is_clear else "medium",
        "evidence": {
            "device_used_delta_bytes": rise.bytes,
            "supporting_ranks_at_or_before_onset": supporting,
        },
        "phase_attribution": phase and asdict(phase),
    }
