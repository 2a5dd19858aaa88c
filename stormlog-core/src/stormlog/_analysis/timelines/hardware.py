"""Tell which timelines describe one piece of hardware, whatever each plugin calls it."""

from collections import defaultdict

import attrs

from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._model.events import AllocatorSeen, DeviceSeen
from stormlog._model.format import RolledUp
from stormlog._model.recording import Recording, Timeline, per_recording
from stormlog._model.records import HOST, Device

# A level reading is stored about once a second, and a kill loses the last second.
_UNWRITTEN_S = 2.0
_LEAST_GROWTH_BYTES = 64 * MIB
_OF_THE_WHOLE = (series_names.USED, series_names.FREE, series_names.DRIVER_RESERVE)
_OF_THE_DRIVER = (*_OF_THE_WHOLE, series_names.DRIVER, series_names.NEIGHBOUR)


@attrs.frozen(kw_only=True, eq=False)
class Hardware:
    # The job's own name for it, if it has one.
    name: str
    host: str
    # Each timeline, with the device as its plugin described it.
    devices: dict[Timeline, Device]
    # Until then only each window's extremes are kept, and two timelines' are not of one moment.
    rolled_up_until_s: float = 0.0
    window_s: float = 0.0

    def timelines(self, *names: str) -> list[Timeline]:
        return [timeline for timeline in self.devices if timeline.series.name in names]

    def timeline(self, name: str) -> Timeline | None:
        return next(iter(self.timelines(name)), None)

    def described_by(self, *names: str) -> list[Device]:
        """Its descriptions, those that came with these series first."""
        return [self.devices[t] for t in (*self.timelines(*names), *self.devices)]

    def capacity_bytes(self, *names: str) -> int | None:
        """From the first description that has one."""
        return next(filter(None, (d.capacity_bytes for d in self.described_by(*names))), None)

    def most_bytes(self, name: str) -> int | None:
        """How high a series can rise: an allocator's limit binds unless the hardware's is lower."""
        wholes = (self.devices[t].capacity_bytes for t in self.timelines(series_names.FREE))
        return min(filter(None, (self.capacity_bytes(name), *wholes)), default=None)

    @property
    def is_integrated(self) -> bool:
        return any(device.integrated for device in self.devices.values())

    def without(self, *names: str) -> "Hardware":
        kept = {t: device for t, device in self.devices.items() if t.series.name not in names}
        return attrs.evolve(self, devices=kept)


@per_recording
def hardware_of(recording: Recording) -> list[Hardware]:
    devices = _devices(recording)
    # The driver's list of a host's devices, and the ones on which it has seen each process.
    listed: dict[str, set[Device]] = defaultdict(set)
    holding: dict[object, set[Device]] = defaultdict(set)
    opened: dict[object, set[str]] = defaultdict(set)
    for timeline, device in devices.items():
        name, owner = timeline.series.name, (timeline.host, timeline.series.pid)
        if name in (series_names.USED, series_names.DRIVER):
            listed[timeline.host].add(device)
        if name == series_names.DRIVER:
            holding[owner].add(device)
        elif name == series_names.ALLOCATED and device.name != HOST:
            opened[owner].add(device.name)

    groups: dict[tuple[str, str], dict[Timeline, Device]] = defaultdict(dict)
    for timeline, device in devices.items():
        owner, same = (timeline.host, timeline.series.pid), device
        known = listed[timeline.host]
        is_listed = device in known or (device.uuid and device.uuid in {d.uuid for d in known})
        # Without a UUID, or with that of a MIG instance's parent, one candidate still settles it.
        if not is_listed and opened[owner] == {device.name} and device.name.startswith("cuda"):
            candidates = holding[owner] or known
            if len(candidates) == 1 and (holding[owner] or _may_be(device, *candidates)):
                (same,) = candidates
        groups[timeline.host, same.uuid or same.name][timeline] = device

    rolled = [(event, source) for event, source in recording._sourced(RolledUp) if event.window_s]
    until_s, window_s = defaultdict[str, float](float), defaultdict[str, float](float)
    for event, source in rolled:
        host = source.manifest.host
        until_s[host] = max(until_s[host], source.start_s + event.until_s)
        window_s[host] = max(window_s[host], event.window_s)
    found = [
        Hardware(name="", host=h, devices=group, rolled_up_until_s=until_s[h], window_s=window_s[h])
        for (h, _), group in groups.items()
    ]
    named = [
        attrs.evolve(h, name=h.described_by(series_names.ALLOCATED)[0].name, devices=_lasting(h))
        for h in found
    ]
    hosts = {hardware.host: hardware for hardware in named if hardware.name == HOST}
    unified = {
        (e.process, e.plugin, e.device) for e in recording.events(AllocatorSeen) if e.unified
    }
    for index, hardware in enumerate(named):
        if any((t.process, t.plugin, t.series.device) in unified for t in hardware.devices):
            # The driver charges those pages to nobody, so they would pass for other processes'.
            named[index] = hardware.without(*_OF_THE_DRIVER)
        elif hardware.is_integrated and hardware.host in hosts:
            named[index] = _on_the_hosts_ram(hardware, hosts[hardware.host])
    return named


def _on_the_hosts_ram(gpu: Hardware, host: Hardware) -> Hardware:
    """What is free on an integrated GPU is what is free in the RAM, whatever a cgroup allows."""
    devices = [*gpu.described_by(), *host.described_by()]
    ram_bytes = max(device.capacity_bytes or 0 for device in devices)
    free = host.timeline(series_names.FREE)
    if free is None or free.peak > ram_bytes:
        return gpu
    free = attrs.evolve(free, series=attrs.evolve(free.series, device=gpu.name))
    whole = attrs.evolve(devices[0], capacity_bytes=ram_bytes, integrated=True)
    return attrs.evolve(gpu, devices=gpu.without(*_OF_THE_WHOLE).devices | {free: whole})


def _lasting(hardware: Hardware) -> dict[Timeline, Device]:
    """Without the figures of allocators that went unread while the driver saw their process grow.

    Their peak is not the job's, and their last reading says nothing of what came after.
    """
    outgrown: set[object] = set()
    for driver in hardware.timelines(series_names.DRIVER):
        own = [t for t in hardware.timelines(series_names.ALLOCATED) if t.process == driver.process]
        if own:
            is_later = driver.times_s > max(t.times_s[-1] for t in own) + _UNWRITTEN_S
            before, after = (driver.values[when].max(initial=0) for when in (~is_later, is_later))
            if after > before + _LEAST_GROWTH_BYTES:
                outgrown.update((t.process, t.plugin) for t in own)
    return {t: d for t, d in hardware.devices.items() if (t.process, t.plugin) not in outgrown}


def _may_be(device: Device, listed: Device) -> bool:
    is_another = device.uuid and not device.uuid.startswith("MIG-")
    return not is_another and device.model in (None, listed.model)


def _devices(recording: Recording) -> dict[Timeline, Device]:
    # A process's "cuda:0" need not be another's, and NVML has its own numbering.
    known: dict[tuple[str, str | None, int | None, str], Device] = {}
    for seen, source in recording._sourced(DeviceSeen):
        pid = source.process.pid if source.process else None
        for owner in (pid, None):
            known[source.manifest.host, seen.plugin, owner, seen.device.name] = seen.device
    devices = {}
    for timeline in recording.timelines():
        host, plugin, name = timeline.host, timeline.plugin, timeline.series.device
        device = known.get((host, plugin, timeline.series.pid, name))
        devices[timeline] = device or known.get((host, plugin, None, name), Device(name=name))
    return devices
