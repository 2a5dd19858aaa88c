"""Generate recordings of a job on a 16 GiB GPU, as the watcher and a recorder would write them."""

import attrs

import stormlog
from stormlog.plugin import AllocatorSeen, Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder

MIB, GIB = 2**20, 2**30
TOTAL, RESERVE, CONTEXT = 16 * GIB, 300 * MIB, 500 * MIB
NEIGHBOUR = 4242
SECONDS = 60


def level(value, time_s):
    return value(time_s) if callable(value) else value


def after(start_s, value, before=0):
    return lambda time_s: value if time_s >= start_s else before


def during(start_s, end_s, value, otherwise=0):
    return lambda time_s: value if start_s <= time_s < end_s else otherwise


@attrs.frozen
class Framework:
    """Each figure is a number, or a function of the time."""

    live: object
    reserved: object = None
    split: object = None
    retries: object = None
    ooms: object = None
    mark: object = None
    name: str = "torch"
    uuid: str | None = "GPU-a"
    limit: int | None = None
    preallocated: bool = False
    settings: str = ""
    # What it holds without saying so.
    pool: int = 0

    def readings(self, time_s):
        figures = {
            Series("allocated_bytes", "cuda:0"): self.live,
            Series("allocated_peak_bytes", "cuda:0", kind="peak"): self.mark,
            Series("reserved_bytes", "cuda:0"): self.reserved,
            Series("inactive_split_bytes", "cuda:0"): self.split,
            Series("alloc_retries", "cuda:0", unit="count", kind="counter"): self.retries,
            Series("ooms", "cuda:0", unit="count", kind="counter"): self.ooms,
        }
        return {series: level(value, time_s) for series, value in figures.items()}


def record(
    folder, *frameworks, outside=CONTEXT, others=0, listed_as=1, nvml=True, steps=True, events=()
):
    """The driver is read between the recorder's samples. It knows the job as `listed_as`."""
    builder = RecordingBuilder(folder)
    writer = builder._writer(1, SECONDS)

    def whole(name, **fields):
        return Series(name, "nvml:3", scope="device", **fields)

    writer.add_event(
        0, "cuda", DeviceSeen(device=Device(name="nvml:3", capacity_bytes=TOTAL, uuid="GPU-a"))
    )
    for each in frameworks:
        device = Device(name="cuda:0", capacity_bytes=each.limit or TOTAL, uuid=each.uuid)
        writer.add_event(0, each.name, DeviceSeen(device=device))
        seen = AllocatorSeen(
            device="cuda:0",
            settings=each.settings,
            limit_bytes=each.limit,
            preallocated=each.preallocated,
            sharing_advice=f"Tell {each.name} to share.",
        )
        writer.add_event(0, each.name, seen)
    for tick in range(10 * SECONDS):
        time_s, last = tick / 10, tick == 10 * SECONDS - 1
        for each in frameworks:
            writer.add_samples(time_s, each.name, each.readings(time_s), repeat=last)
        host = {Series("job_bytes", scope="device"): GIB, Series("rss_bytes"): GIB}
        host[Series("steps", unit="count", kind="counter")] = tick // 5 if steps else None
        writer.add_samples(time_s, "host", host, repeat=last)
        time_s += 0.05
        job = level(outside, time_s)
        job += sum(level(each.reserved, time_s) or each.pool for each in frameworks)
        used = RESERVE + job + level(others, time_s)
        driver = {
            whole("used_bytes"): used,
            whole("free_bytes"): TOTAL - used,
            whole("driver_reserve_bytes"): RESERVE,
            whole("neighbour_bytes", pid=NEIGHBOUR): level(others, time_s),
        }
        if listed_as == 1:
            driver[Series("driver_bytes", "nvml:3", pid=1)] = job
        elif listed_as:
            driver[whole("neighbour_bytes", pid=listed_as)] = job
        writer.add_samples(time_s, "cuda", driver if nvml else {}, repeat=last)
    for event in events:
        builder.event(event)
    return builder


def analyse(folder, *frameworks, **options):
    report = stormlog.analyze(record(folder, *frameworks, **options).finish())
    assert report.notes == []
    return report
