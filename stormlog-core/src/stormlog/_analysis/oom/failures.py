"""Fill in what an out-of-memory message leaves out, from the recording."""

import math

import attrs

from stormlog._analysis.ledger.ledger import Ledger, ledgers_of
from stormlog._analysis.ledger.process_usage import Allocator
from stormlog._analysis.oom.verdict import cause_of
from stormlog._analysis.timelines.levels import cut
from stormlog._model import series_names
from stormlog._model.events import DeviceSeen
from stormlog._model.observations import OutOfMemory
from stormlog._model.oom.figures import Figures, settings_on
from stormlog._model.oom.wordings import XLA_FRAMEWORKS
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Process

# An error is noticed up to this long after it was raised, when temporaries have been freed.
_NOTICED_S = 1.5


@attrs.frozen(kw_only=True)
class Scene:
    """One failed request, and the device as it was then."""

    figures: Figures
    process: Process | None
    time_s: float
    kept: OutOfMemory | None
    ledger: Ledger | None = None
    allocator: Allocator | None = None


def scene_of(
    recording: Recording,
    said: Figures,
    process: Process | None,
    time_s: float,
    kept: OutOfMemory | None,
) -> Scene:
    scene = Scene(figures=said, process=process, time_s=time_s, kept=kept)
    ledgers = [
        ledger
        for ledger in ledgers_of(recording)
        if process is None or ledger.hardware.host == process.host
    ]
    if said.shared_memory:
        return attrs.evolve(scene, figures=_in_shared_memory(recording, scene))
    if said.device != HOST and (found := _place(ledgers, scene)):
        ledger, allocator = found
        scene = attrs.evolve(scene, ledger=ledger, allocator=allocator)
        return attrs.evolve(scene, figures=_on_accelerator(said, ledger, allocator, time_s))
    accelerators = [ledger.device for ledger in ledgers if ledger.device != HOST]
    if said.device is None and accelerators:
        # It may come from a library that has no allocator of ours, on the one device in use.
        only = accelerators[0] if len(accelerators) == 1 else None
        return attrs.evolve(scene, figures=attrs.evolve(said, device=only))
    # Without an accelerator, XLA's general words can only be about the host.
    is_general = said.device is None and said.framework in XLA_FRAMEWORKS
    has_device = any(seen.plugin == said.framework for seen in recording.events(DeviceSeen))
    if said.device == HOST or (is_general and not has_device):
        scene = attrs.evolve(scene, ledger=next((x for x in ledgers if x.device == HOST), None))
        return attrs.evolve(scene, figures=_on_host(recording, scene))
    return scene


def _place(ledgers: list[Ledger], scene: Scene) -> tuple[Ledger, Allocator] | None:
    said = scene.figures
    places = [(ledger, each) for ledger in ledgers for each in ledger.allocators]
    # A launcher relays its rank's error, and has no allocator of its own.
    places = [place for place in places if place[1].live.process == scene.process] or places
    places = [place for place in places if place[1].live.plugin == said.framework] or places
    if said.device and said.device.startswith("GPU:"):
        # TensorFlow numbers the devices that it has been left, from 0.
        places.sort(key=lambda place: (len(name := place[1].live.series.device), name))
        places = places[int(said.device.removeprefix("GPU:")) :][:1] or places
    elif said.device:
        places = [place for place in places if place[1].live.series.device == said.device]
    # XLA names no device, and the fullest is the one that fails first.
    return max(
        places,
        key=lambda p: (_recent(p[1].live, scene.time_s), -p[0].at(scene.time_s).known("free")),
        default=None,
    )


def _recent(timeline: Timeline, time_s: float) -> int:
    return int(cut(timeline, time_s - _NOTICED_S, time_s).peak)


def _on_accelerator(said: Figures, ledger: Ledger, allocator: Allocator, time_s: float) -> Figures:
    live = _recent(allocator.live, time_s)
    mark = allocator.timelines.get(series_names.ALLOCATED_PEAK)
    if mark and mark.at(time_s + 1) != mark.at(time_s - _NOTICED_S):
        live = max(live, _recent(mark, time_s + 1))
    reserved = max(_recent(allocator.reserved, time_s), live) if allocator.reserved else None

    entry = ledger.fullest(time_s - _NOTICED_S, time_s)
    (usage,) = (each for each in ledger.usages if allocator in each.allocators)
    others, outside = entry.parts.get("other_processes"), None
    for sibling in ledger.usages:
        if sibling is not usage and sibling.span_s[1] >= time_s - _NOTICED_S:
            others = (others or 0) + sum(_recent(t, time_s) for t in sibling.holdings)
    if usage.rest and reserved is not None:
        outside = _recent(usage.rest, time_s)
    for second in usage.allocators:
        if second is not allocator:
            outside = (outside or 0) + _recent(second.reserved or second.live, time_s)

    measured = {
        "capacity_bytes": ledger.total_bytes,
        "allocated_bytes": live,
        "reserved_bytes": reserved,
        "free_bytes": entry.parts.get("free"),
        "other_processes_bytes": others,
        "outside_bytes": outside,
    }
    # The message was written at the very moment, so its figures go first.
    figures = attrs.evolve(
        said,
        device=allocator.live.series.device,
        framework=allocator.live.plugin or said.framework,
        settings=said.settings | settings_on(allocator.seen.settings),
        **{name: value for name, value in measured.items() if getattr(said, name) is None},  # type: ignore[arg-type]
    )
    limit = allocator.seen.limit_bytes
    return _within_limit(figures, limit, ledger) if limit else figures


def _within_limit(figures: Figures, limit: int, ledger: Ledger) -> Figures:
    """An allocator with a limit fails inside it, whatever the device has free."""
    live, free = figures.allocated_bytes or 0, figures.free_bytes
    held = figures.reserved_bytes or live
    fits_in_all = live + (figures.requested_bytes or 0) <= limit
    if free is not None and not (fits_in_all and held >= limit):
        on_device = attrs.evolve(figures, capacity_bytes=ledger.total_bytes, allowed_bytes=limit)
        if not fits_in_all:
            # A larger pool would have taken in what this one left unused.
            on_device = attrs.evolve(on_device, free_bytes=free + held - live, reserved_bytes=live)
        if cause_of(on_device)[0] != "unknown":
            return on_device
    return attrs.evolve(
        figures,
        capacity_bytes=limit,
        free_bytes=max(limit - held, 0),
        other_processes_bytes=None,
        outside_bytes=None,
    )


def _in_shared_memory(recording: Recording, scene: Scene) -> Figures:
    used, free = map(recording.timeline, (series_names.SHM_USED, series_names.SHM_FREE))
    if not (used and free):
        return scene.figures
    total = int(used.last + free.last)
    taken = int(cut(used, scene.time_s - _NOTICED_S, scene.time_s + _NOTICED_S).peak)
    return attrs.evolve(scene.figures, capacity_bytes=total, allocated_bytes=taken)


def _on_host(recording: Recording, scene: Scene) -> Figures:
    kept, ledger = scene.kept, scene.ledger
    devices = [seen.device for seen in recording.events(DeviceSeen) if seen.device.name == HOST]
    total = ledger.total_bytes if ledger else next((d.capacity_bytes for d in devices), None)
    held, limit = (kept.rss_bytes, kept.address_space_limit_bytes) if kept else (None, None)
    figures = attrs.evolve(scene.figures, device=HOST, capacity_bytes=total, allocated_bytes=held)
    if limit and limit < (total or math.inf):
        return attrs.evolve(figures, capacity_bytes=limit)
    if ledger is None:
        return figures
    entry = ledger.fullest(scene.time_s - _NOTICED_S, scene.time_s)
    return attrs.evolve(
        figures,
        allocated_bytes=max(entry.known("job"), held or 0),
        other_processes_bytes=entry.parts["other_processes"],
        free_bytes=entry.parts["free"],
    )
