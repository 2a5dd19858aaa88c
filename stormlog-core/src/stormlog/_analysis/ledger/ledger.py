"""Account for every byte of each device. docs/concepts/measurement.md defines the parts."""

from collections import defaultdict
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from stormlog._analysis.ledger.process_usage import Allocator, ProcessUsage, are_listed, usages_of
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._analysis.timelines.levels import Floats, held, moments, released, remainder
from stormlog._model import series_names
from stormlog._model.events import Unmeasured
from stormlog._model.recording import Recording, Timeline, per_recording
from stormlog._model.records import HOST

LABELS = {
    "live": "live tensors",
    "cached": "cached and reusable",
    "fragmented": "fragmented",
    "private_pools": "private pools, unused",
    "pool": "preallocated pool, unused",
    "outside": "outside the allocator",
    "job": "the job",
    "pinned": "pinned",
    "other_processes": "other processes",
    "driver": "the driver's reserve",
    "unexplained": "unexplained",
    "free": "free",
}
# Where memory that was in use only between two samples must have come from.
_SPARE = (
    *("cached", "private_pools", "pool", "fragmented"),
    *("free", "unexplained", "job", "other_processes"),
)
_TIGHT_SHARE = 0.05
_MOST_CONTEXT_BYTES = 2**30

_Parts = dict[str, Floats | None]


@attrs.frozen(kw_only=True)
class Entry:
    """One moment's bytes. A part that is None is unknown, and lies in `job` or `unexplained`."""

    time_s: float
    parts: dict[str, int | None]

    def known(self, *names: str) -> int:
        return sum(self.parts.get(name) or 0 for name in names)

    @property
    def in_use(self) -> int:
        """By the job. On an accelerator, that leaves out what its allocators hold in reserve."""
        return self.known("live", "job", "pinned")


@attrs.frozen(kw_only=True, eq=False)
class Ledger:
    hardware: Hardware
    total_bytes: int | None
    usages: list[ProcessUsage]
    times_s: Floats
    # At each of `times_s`, those that are not None sum to `total_bytes`.
    parts: _Parts

    @property
    def device(self) -> str:
        return self.hardware.name

    @property
    def allocators(self) -> list[Allocator]:
        return [allocator for usage in self.usages for allocator in usage.allocators]

    @property
    def is_idle(self) -> bool:
        """Whether the job has only opened the device, as JAX does with all that it can see."""
        if self.allocators:
            return not any(allocator.live.peak for allocator in self.allocators)
        return all(t.peak < _MOST_CONTEXT_BYTES for each in self.usages for t in each.holdings)

    @property
    def is_unused(self) -> bool:
        """Whether the job's processes are known to have held nothing at all on it."""
        return bool(self.usages) and not any(t.peak for e in self.usages for t in e.holdings)

    @property
    def tight(self) -> NDArray[np.bool_]:
        """For each of `times_s`, whether the device is known to have been nearly full."""
        free = self.parts.get("free")
        if free is None or not self.total_bytes:
            return np.zeros(len(self.times_s), bool)
        return free < _TIGHT_SHARE * self.total_bytes

    def was_tight(self, start_s: float, end_s: float) -> bool:
        first, last = self.times_s.searchsorted([start_s, end_s], side="right")
        return bool(self.tight[max(first - 1, 0) : last].any())

    def at(self, time_s: float) -> Entry:
        index = max(int(self.times_s.searchsorted(time_s, side="right")) - 1, 0)
        parts = {name: None if v is None else int(v[index]) for name, v in self.parts.items()}
        return Entry(time_s=round(float(self.times_s[index]), 3), parts=parts)

    def fullest(self, start_s: float, end_s: float) -> Entry:
        """The moment of a span at which least was free, or the last of them."""
        first, last = self.times_s.searchsorted([start_s, end_s], side="right")
        entries = map(self.at, self.times_s[max(first - 1, 0) : max(last, 1)][::-1].tolist())
        return min(entries, key=lambda entry: entry.known("free") or -entry.in_use)

    def at_peak(self, peak_bytes: int | None = None) -> Entry:
        """The job's highest use, which is `peak_bytes` if that is known to be above the samples."""
        use = next(n for n in ("live", "job", "unexplained") if self.parts.get(n) is not None)
        levels, free = self.parts[use], self.parts.get("free")
        assert levels is not None
        if (pinned := self.parts.get("pinned")) is not None:
            levels = levels + pinned
        if self.usages[1:] and self.times_s[-1] >= (from_s := self.hardware.rolled_up_until_s) > 0:
            levels = np.where(self.times_s >= from_s, levels, -1)
        highest = np.flatnonzero(levels == levels.max())
        fullest = highest[0 if free is None else free[highest].argmin()]
        time_s, peak = self.times_s[fullest], levels[fullest]
        marks = series_names.RSS_PEAK if self.device == HOST else series_names.ALLOCATED_PEAK
        for mark in self.hardware.timelines(marks):
            if mark.peak > peak:
                time_s, peak = mark.times_s[mark.values.argmax()], mark.peak
        entry = self.at(time_s)
        missing = int(max(peak, peak_bytes or 0)) - entry.known(use, "pinned")
        for name in _SPARE:
            if name != use and (taken := min(missing, entry.known(name))) > 0:
                entry.parts[name] = entry.known(name) - taken
                entry.parts[use] = entry.known(use) + taken
                missing -= taken
        return entry


@per_recording
def ledgers_of(recording: Recording) -> list[Ledger]:
    """One for each accelerator that the job opened, and one for each host."""
    return list(_ledgers(recording))


def _ledgers(recording: Recording) -> Iterator[Ledger]:
    everything = hardware_of(recording)
    # A log of the driver's figures knows of no job, and all of its devices matter.
    has_job = any(hardware.name == HOST for hardware in everything)
    for hardware in everything:
        total = hardware.capacity_bytes(series_names.USED, series_names.FREE)
        usages = [] if hardware.name == HOST else usages_of(recording, hardware)
        if hardware.name == HOST:
            found = _on_host(hardware, total)
            found = found and _with_integrated_gpus(recording, hardware, *found)
        elif usages or not has_job:
            found = _on_accelerator(hardware, total, usages, _in_ram(everything, hardware))
        else:
            continue
        if found:
            times_s, parts = found
            parts = _balanced(parts, total, times_s)
            yield Ledger(
                hardware=hardware, total_bytes=total, usages=usages, times_s=times_s, parts=parts
            )


def _on_host(hardware: Hardware, total: int | None) -> tuple[Floats, _Parts] | None:
    job = hardware.timeline(series_names.JOB)
    if job is None:
        return None
    times_s, limits = job.times_s, hardware.timelines(series_names.FREE, series_names.CGROUP_FREE)
    own: _Parts = {"job": job.values}
    if pins := hardware.timelines(series_names.PINNED):
        pinned = sum(held(released(each), times_s) for each in pins)
        own = {"job": (job.values - pinned).clip(min=0), "pinned": np.minimum(pinned, job.values)}
    if not (total and limits):
        return times_s, own | {"other_processes": None, "free": None}
    read_s = moments(limits)
    free = np.min([held(limit, read_s, limit.values[0]) for limit in limits], axis=0)
    others = remainder(
        attrs.evolve(limits[0], times_s=read_s, values=total - free), [released(job)]
    )
    return times_s, own | {"other_processes": held(others, times_s, others.values[0])}


def _with_integrated_gpus(
    recording: Recording, host: Hardware, times_s: Floats, parts: _Parts
) -> tuple[Floats, _Parts]:
    """Such a GPU's memory is RAM that is in no process's figures, and would pass for others'."""
    gpus = [h for h in hardware_of(recording) if h.is_integrated and h.host == host.host]
    job, others = parts["job"], parts["other_processes"]
    if not gpus or job is None or others is None:
        return times_s, parts
    usages = [usage for gpu in gpus for usage in usages_of(recording, gpu)]
    # Where some of it is in the job's resident memory after all, it must not count twice.
    own = np.minimum(sum(usage.at_least(times_s) for usage in usages), others)
    ram, cgroup = map(host.timeline, (series_names.FREE, series_names.CGROUP_FREE))
    if ram and cgroup:
        # No cgroup is charged for it, so it matters only once the RAM is the nearer limit.
        own = np.minimum(own, (held(cgroup, times_s) - held(ram, times_s)).clip(min=0))
    is_known = all(usage.driver or usage.is_itemised for usage in usages)
    if not usages:
        is_known = all(e.what != series_names.JOBS_SHARE for e in recording.events(Unmeasured))
    rest = "other_processes" if is_known else "unexplained"
    return times_s, parts | {"job": job + own, "other_processes": None} | {rest: others - own}


def _in_ram(everything: list[Hardware], gpu: Hardware) -> Timeline | None:
    """The job's memory on the host, if that takes room from this GPU."""
    hosts = (h for h in everything if h.name == HOST and h.host == gpu.host and gpu.is_integrated)
    return next((host.timeline(series_names.JOB) for host in hosts), None)


def _on_accelerator(
    hardware: Hardware, total: int | None, usages: list[ProcessUsage], in_ram: Timeline | None
) -> tuple[Floats, _Parts] | None:
    taken, reserve = _taken(hardware, total)
    own = [t for each in usages for t in (*each.holdings, *(a.live for a in each.allocators))]
    if not (own or taken):
        return None
    times_s = moments([*own, taken] if taken else own)
    if usages:
        starts_s, ends_s = zip(*(usage.span_s for usage in usages), strict=True)
        times_s = times_s[(times_s >= min(starts_s)) & (times_s <= max(ends_s))]
    parts: _Parts = _of_the_job(usages, times_s) if usages else {"job": None}

    is_listed = are_listed(usages)
    if usages and not is_listed:
        parts.setdefault("outside", None)
    parts["other_processes"] = None
    if taken is None:
        return times_s, parts | {"free": None}
    rest = remainder(taken, [released(t) for each in usages for t in each.holdings])
    levels = held(rest, times_s, rest.values[0])
    if in_ram:
        on_host, job = np.minimum(held(in_ram, times_s), levels), parts.get("job")
        parts["job"], levels = on_host if job is None else job + on_host, levels - on_host
    if reserve:
        parts["driver"] = np.minimum(levels, reserve)
    parts["other_processes" if is_listed else "unexplained"] = (levels - reserve).clip(min=0)
    return times_s, parts


def _taken(hardware: Hardware, total: int | None) -> tuple[Timeline | None, float]:
    """All that is not free, and how much of it the driver keeps for itself."""
    used, free = hardware.timeline(series_names.USED), hardware.timeline(series_names.FREE)
    reserve = hardware.timeline(series_names.DRIVER_RESERVE)
    if not (total and free):
        return used, reserve.last if reserve else 0.0
    # nvidia-smi counts the reserve neither as used nor as free.
    unlisted = max(total - free.values[0] - used.values[0], 0.0) if used else 0.0
    return attrs.evolve(free, values=total - free.values), reserve.last if reserve else unlisted


def _of_the_job(usages: list[ProcessUsage], times_s: Floats) -> _Parts:
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros_like(times_s))
    unknown = [] if any(each.allocators for each in usages) else ["live", "cached", "outside"]
    for usage in usages:
        present = times_s <= usage.span_s[1]
        for allocator in usage.allocators:
            live = held(allocator.live, times_s) * present
            sums["live"] += live
            unused = "pool" if allocator.seen.preallocated else "cached"
            if allocator.reserved is None:
                unknown += [unused, "outside"]
                continue
            spare = (held(allocator.reserved, times_s) * present - live).clip(min=0)
            if pools := allocator.timelines.get(series_names.PRIVATE_POOLS):
                private = np.minimum(held(pools, times_s), spare)
                sums["private_pools"] += private
                spare -= private
            if split := allocator.split:
                fragmented = np.minimum(held(split, times_s), spare)
                sums["fragmented"] += fragmented
                spare -= fragmented
            sums[unused] += spare
        if usage.rest:
            sums["outside" if usage.is_itemised else "job"] += held(usage.rest, times_s) * present
    return {**dict.fromkeys([*unknown, "fragmented"]), **sums}


def _balanced(parts: _Parts, total: int | None, times_s: Floats) -> _Parts:
    """Give what is left to `free`, or to `unexplained` if the free memory was not measured."""
    if total is not None:
        left = np.full_like(times_s, total)
        for name in LABELS:
            if (values := parts.get(name)) is not None:
                # Figures of different ages can overshoot. The later parts are the less certain.
                parts[name] = values = np.minimum(values.round(), left)
                left = left - values
        parts["unexplained" if "free" in parts else "free"] = left
    else:
        parts["free"] = None
    return {name: parts[name] for name in LABELS if name in parts}
