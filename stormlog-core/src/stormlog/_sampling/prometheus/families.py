"""Name the figures as Prometheus expects, with labels that stay few whatever the job does."""

from collections import Counter
from collections.abc import Mapping

from stormlog._base.text import printable
from stormlog._model import series_names
from stormlog._model.records import HOST, Series
from stormlog._sampling.prometheus.latest import Figures

Labels = tuple[tuple[str, str], ...]

_LONGEST_LABEL = 100
_MOST_PLUGIN_SERIES = 200

_OF_PROCESS = {
    series_names.RSS: "Resident memory, shared pages included.",
    series_names.RSS_PEAK: "The kernel's high-water mark of resident memory.",
    series_names.ANONYMOUS: "Memory that no file backs.",
    series_names.WRITABLE: "Private memory that may be written, resident or not.",
    series_names.PSS: "Resident memory, each shared page divided among its users.",
    series_names.PRIVATE: "Written pages that no other process shares.",
    series_names.HEAP_USED: "What malloc has handed out.",
    series_names.HEAP_FREE: "Freed memory in the C heap.",
    series_names.PINNED: "Page-locked memory that the framework holds, cache included.",
    series_names.MODULES: "Imported Python modules.",
    series_names.STEPS: "Steps so far.",
    series_names.FRAMEWORK_CALLS: "Batches read and functions called, beside a cache of data.",
    series_names.PASS_AGE: "How long one slow pass through a model has run, or 0 after it.",
    series_names.ALLOCATED: "Live in the framework's allocator.",
    series_names.ALLOCATED_PEAK: "The allocator's high-water mark of live memory.",
    series_names.RESERVED: "Held by the framework's allocator, cache included.",
    series_names.RESERVED_PEAK: "The allocator's high-water mark of held memory.",
    series_names.INACTIVE_SPLIT: "Free memory in the allocator's partly used segments.",
    series_names.PRIVATE_POOLS: "Free memory in the allocator's private pools.",
    series_names.PRIVATE_SPLIT: "Free memory in the partly used segments of private pools.",
    series_names.ALLOC_RETRIES: "Allocations that were tried again after emptying the cache.",
    series_names.OOMS: "Allocations that failed.",
    series_names.DRIVER: "What the driver charges to the process.",
}
_OF_DEVICE = {
    series_names.JOB: "The job's processes together, with shared pages counted once.",
    series_names.QUEUED: "The part of that in shared memory which no process has resident.",
    series_names.USED: "In use by all processes.",
    series_names.FREE: "Still available.",
    series_names.DRIVER_RESERVE: "What the driver keeps for itself.",
    series_names.CGROUP_USED: "In use against the cgroup's limit.",
    series_names.CGROUP_FREE: "Left under the cgroup's limit.",
    series_names.SHM_USED: "In use in /dev/shm.",
    series_names.SHM_FREE: "Left in /dev/shm.",
    series_names.OOM_KILLS: "The kernel's out-of-memory kills, for the cgroup or else the machine.",
}
_COUNTERS = {
    series_names.STEPS,
    series_names.FRAMEWORK_CALLS,
    series_names.ALLOC_RETRIES,
    series_names.OOMS,
    series_names.OOM_KILLS,
}
# Of the others, a sum over processes would count shared pages twice or add unrelated moments.
_ADDITIVE = {
    *(series_names.PSS, series_names.PRIVATE, series_names.PINNED),
    *(series_names.PRIVATE_POOLS, series_names.PRIVATE_SPLIT),
    *(
        series_names.ALLOCATED,
        series_names.RESERVED,
        series_names.INACTIVE_SPLIT,
        series_names.DRIVER,
    ),
}
_LIMITS = {
    series_names.FREE: "memory",
    series_names.CGROUP_FREE: "cgroup",
    series_names.SHM_FREE: "shm",
}


def _name(scope: str, name: str) -> str:
    return f"stormlog_{scope}_{name}{'_total' * (name in _COUNTERS)}"


HELP = {
    **{_name("process", name): text for name, text in _OF_PROCESS.items()},
    **{_name("device", name): text for name, text in _OF_DEVICE.items()},
    "stormlog_device_capacity_bytes": "The device's size, or the cgroup's limit if that is less.",
    "stormlog_headroom_bytes": "What is left before a limit is reached.",
    "stormlog_processes": "Live processes.",
    "stormlog_collector_up": "1 if all of the plugin's collectors work in all processes.",
    "stormlog_plugin_value": "A series that a third party's plugin samples.",
    "stormlog_plugin_series_omitted": "Series of plugins that are left out, for being too many.",
    "stormlog_job_info": "Always 1. Its labels describe the job.",
    "stormlog_job_running": "1 until the job has ended.",
    "stormlog_job_exit_code": "How the job ended.",
    "stormlog_updated_timestamp_seconds": "When these figures were gathered.",
}


class Table:
    """Each metric's values, by their labels."""

    def __init__(self, recording: str, rank: int | None) -> None:
        self.values: dict[str, dict[Labels, float]] = {}
        self._common = {"recording": recording, "rank": rank}

    def key(self, **labels: object) -> Labels:
        merged = self._common | labels
        shown = {
            n: "" if v is None else printable(str(v))[:_LONGEST_LABEL] for n, v in merged.items()
        }
        return tuple(sorted(shown.items()))

    def put(self, name: str, value: float, how: str = "max", /, **labels: object) -> None:
        """`how` joins it with a value that has the same labels: "max", "min" or "sum"."""
        values, key = self.values.setdefault(name, {}), self.key(**labels)
        both = (value, values[key]) if key in values else (value,)
        values[key] = sum(both) if how == "sum" else min(both) if how == "min" else max(both)


def fill(
    table: Table, own: Figures, posted: Mapping[int, Figures], parents: Mapping[int, int]
) -> None:
    """`own` are the watcher's figures, and `parents` has each of the job's processes."""
    places = {pid: _place(pid, own, posted, parents) for pid in parents}
    for (rank, role), count in Counter(places.values()).items():
        table.put("stormlog_processes", count, rank=rank, role=role)
    for device, size in own.capacities.items():
        table.put("stormlog_device_capacity_bytes", size, device=device)
    readings: dict[tuple[int | None, Series], float] = {}
    # The watcher's come last, since it reads on while a process holds the GIL.
    for poster, figures in (*((pid, posted[pid]) for pid in parents if pid in posted), (None, own)):
        for plugin, works in figures.health.items():
            table.put("stormlog_collector_up", works, "min", plugin=plugin)
        for series, value in figures.readings:
            owner = series.pid or poster if series.scope == "process" else None
            # A device's figure with a process's id is another job's.
            if owner in places if series.scope == "process" else series.pid is None:
                alike = Series(series.name, series.device, scope=series.scope, unit=series.unit)
                readings[owner, alike] = value

    omitted = set()
    for (pid, series), value in readings.items():
        labels: dict[str, object] = {"device": series.device}
        if pid is not None:
            labels["rank"], labels["role"] = places[pid]
        if series.name not in (_OF_DEVICE if pid is None else _OF_PROCESS):
            labels |= {"series": series.name, "unit": series.unit}
            others = table.values.get("stormlog_plugin_value", {})
            if len(others) < _MOST_PLUGIN_SERIES or table.key(**labels) in others:
                table.put("stormlog_plugin_value", value, **labels)
            else:
                omitted.add(table.key(**labels))
        # A count that starts anew with each worker is no counter of the pool's.
        elif not (series.name in _COUNTERS and labels.get("role") == "child"):
            how = "sum" if series.name in _ADDITIVE else "max"
            table.put(_name(series.scope, series.name), value, how, **labels)
        labels.pop("role", None)
        if pid is None and (limit := _LIMITS.get(series.name)):
            table.put("stormlog_headroom_bytes", value, "min", limit=limit, **labels)
        # An allocator that took the device at the start leaves the driver's figures flat.
        capacity = posted[pid].capacities.get(series.device) if pid and pid in posted else None
        if capacity and series.name == series_names.ALLOCATED and series.device != HOST:
            left = capacity - value
            table.put("stormlog_headroom_bytes", left, "min", limit="allocator", **labels)
    table.put("stormlog_plugin_series_omitted", len(omitted))


def _place(
    pid: int, own: Figures, posted: Mapping[int, Figures], parents: Mapping[int, int]
) -> tuple[int | None, str]:
    """Its rank and role. A shell or a launcher above a process does not make it a worker."""
    ancestors: list[int] = []
    parent = parents[pid]
    while parent in parents and parent not in ancestors:
        ancestors.append(parent)
        parent = parents[parent]
    above = [posted[ancestor].rank for ancestor in ancestors if ancestor in posted]
    rank = posted[pid].rank if pid in posted else above[0] if above else own.rank
    is_main = pid == next(iter(parents)) or (pid in posted and above[:1] != [rank])
    return rank, "main" if is_main else "child"
