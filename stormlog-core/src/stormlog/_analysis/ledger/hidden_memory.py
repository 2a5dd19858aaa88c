"""Find a drift, a step or a spike in what a process holds outside its allocators."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from stormlog._analysis.leak.by_sample import growth_by_sample, severity_by_sample
from stormlog._analysis.leak.growths import warm_ups
from stormlog._analysis.leak.trend import growth_of
from stormlog._analysis.ledger.ledger import Ledger
from stormlog._analysis.ledger.process_usage import ProcessUsage
from stormlog._analysis.timelines.levels import cut, held, stretches
from stormlog._base.text import MIB, duration, size
from stormlog._model import series_names
from stormlog._model.growth import WARM_UP_STEPS, Growth
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import Finding, Process, Severity

# Shares of the device. Kernels that load on first use take a few hundred MiB at any time.
_DRIFT_SHARE, _JUMP_SHARE, _LARGE_SHARE = 0.01, 0.05, 0.2
_LEAST_DRIFT_BYTES, _LEAST_JUMP_BYTES = 128 * MIB, 512 * MIB
_LEAST_DRIFT_S = 2.5
# A job that counts no steps is taken to be setting up for this share of its time on the device.
_START_UP_SHARE = 0.2
# The allocator's cache can come and go unseen between two of its readings, but not for this long.
_LEAST_SPIKE_S = 1.2
# Where the driver and the allocator are read at the same moments, only this share is noise.
_NOISE_SHARE = 0.005

ADVICE = {
    "drift": (
        "No tensor holds this, and emptying the cache will not free it. Look for what is created"
        " again and again: communicators or process groups, CUDA graphs, streams, library plans for"
        " ever new shapes, or another library's arrays (CuPy, Numba, TensorRT, a video decoder)."
    ),
    "step": (
        "See what the job first did then: a new collective or process group, a CUDA graph, or"
        " another library on the device. Do that at the start, so that a shortage shows at once."
    ),
    "spike": (
        "Keep this much free, or see what the job did then: a library's workspace, a compiler's"
        " autotuning, or another library's temporary arrays."
    ),
}


@attrs.frozen
class _Change:
    shape: str
    bytes: float
    time_s: float
    words: str
    evidence: dict[str, Any] = attrs.field(factory=dict)
    severity: Severity | None = None


def hidden_memory(
    recording: Recording, ledger: Ledger, *, by_sample: bool = False
) -> Iterator[Finding]:
    """With `by_sample` every reading counts, however early or brief: a file may have only a few."""
    total = ledger.total_bytes or 0
    for usage in ledger.usages:
        outside, process = usage.rest, usage.process
        if not (outside and process and usage.is_itemised):
            continue
        end_s = outside.times_s[-1]
        if by_sample:
            settled, least, least_s = outside, _NOISE_SHARE * total, 0.0
            growth = growth_by_sample(outside.times_s, outside.values, least)
        else:
            settled = cut(outside, settled_s(recording, usage), end_s)
            least, least_s = max(_JUMP_SHARE * total, _LEAST_JUMP_BYTES), _LEAST_SPIKE_S
            growth = _growth(recording, process, outside, total)
            # A job that ends gives its communicators back before its recorder stops.
            end_s -= min(0.1 * (end_s - settled.times_s[0]), 5.0)
        samples = len(outside.values) if by_sample else None
        lasting = _drift(growth, samples) if growth else _step(settled, end_s, least, least_s)
        for change in filter(None, (lasting, _spike(usage, settled, least, least_s))):
            yield Finding(
                kind="hidden_memory",
                severity=change.severity or _severity(change, ledger),
                title=f"{size(change.bytes)} outside the allocator on {ledger.device}:"
                f" {change.words}",
                cause=change.shape,
                why=f"what the driver charges to this process beyond what its allocator holds went"
                f" from {size(settled.values[0])} to as much as {size(settled.peak)}",
                advice=ADVICE[change.shape],
                process=process,
                device=ledger.device,
                bytes=int(change.bytes),
                evidence={"time_s": round(change.time_s, 1), **change.evidence},
            )


def settled_s(recording: Recording, usage: ProcessUsage) -> float:
    """When the context, the libraries' handles and the first collectives are surely there."""
    start_s, end_s = usage.span_s
    steps = recording.timeline(series_names.STEPS, process=usage.process)
    if steps and steps.last > WARM_UP_STEPS:
        return max(float(steps.times_s[steps.values.searchsorted(WARM_UP_STEPS)]), start_s)
    lives = [allocator.live for allocator in usage.allocators]
    first_use_s = max(live.times_s[(live.values > 0).argmax()] for live in lives)
    return float(first_use_s + _START_UP_SHARE * (end_s - first_use_s))


def _growth(recording: Recording, process: Process, outside: Timeline, total: int) -> Growth | None:
    spans = warm_ups(recording, process)
    growth = growth_of(outside, end_s=outside.times_s[-1], warm_ups=spans, least_s=_LEAST_DRIFT_S)
    least = max(_DRIFT_SHARE * total, _LEAST_DRIFT_BYTES)
    return growth if growth and growth.bytes >= least else None


def _drift(growth: Growth, samples: int | None) -> _Change:
    words = f"a steady rise over {duration(growth.duration_s)}"
    evidence = {"bytes_per_s": round(growth.bytes_per_s, 1), "end_s": round(growth.end_s, 1)}
    evidence |= {"samples": samples} if samples else {}
    severity = severity_by_sample(growth) if samples else None
    return _Change("drift", growth.bytes, growth.start_s, words, evidence, severity)


def _step(outside: Timeline, last_s: float, least_bytes: float, least_s: float) -> _Change | None:
    body = cut(outside, outside.times_s[0], last_s)
    floor = np.minimum.accumulate(body.values[::-1])[::-1]
    rise = floor[-1] - body.values[0]
    time_s = float(body.times_s[(floor >= floor[-1] - rise / 2).argmax()])
    if rise < least_bytes or last_s - time_s < least_s:
        return None
    return _Change("step", rise, time_s, f"a step up after {duration(time_s)}")


def _spike(
    usage: ProcessUsage, outside: Timeline, least_bytes: float, least_s: float
) -> _Change | None:
    values, times_s = outside.values, outside.times_s
    lowest_after = np.minimum.accumulate(values[::-1])[::-1]
    heights = values - np.maximum(np.minimum.accumulate(values), lowest_after)
    # What the allocators cannot have held even at their own highest.
    assert usage.driver
    beyond = held(usage.driver, times_s) - (values - heights)
    for allocator in usage.allocators:
        mark = allocator.timelines.get(series_names.RESERVED_PEAK)
        beyond -= mark.peak if mark else np.inf
    spikes = [
        first + int(heights[first:after].argmax())
        for first, after in stretches(heights >= least_bytes)
        if times_s[after] - times_s[first] >= least_s or beyond[first:after].max() >= least_bytes
    ]
    if not spikes:
        return None
    highest = max(spikes, key=lambda index: heights[index])
    words = "a spike" if len(spikes) == 1 else f"the highest of {len(spikes):,} spikes"
    time_s = float(times_s[highest])
    words += f" after {duration(time_s)}"
    return _Change("spike", heights[highest], time_s, words, {"spikes": len(spikes)})


def _severity(change: _Change, ledger: Ledger) -> Severity:
    is_large = change.bytes >= _LARGE_SHARE * (ledger.total_bytes or np.inf)
    if change.shape == "drift":
        return "high" if is_large else "medium"
    # It has a bound, so it matters only if it left the job short.
    end_s = change.time_s if change.shape == "spike" else ledger.times_s[-1]
    return "medium" if ledger.was_tight(change.time_s, end_s) else "low"
