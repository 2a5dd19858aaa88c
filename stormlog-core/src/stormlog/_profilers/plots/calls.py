"""The visualizer of `GPUMemoryProfiler` and `CPUMemoryProfiler`."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.formats.events import AnyEvent
from stormlog._profilers.formats.files import StrPath, check_format, write_csv, write_json
from stormlog._profilers.formats.upgrade import as_events
from stormlog._profilers.plots.figures import Bars, Heatmap, Lines, draw, draw_interactive, show
from stormlog._storage.write.user_files import unused

# A metric: its title, its unit, the size of that unit, and how a name's calls are combined.
_METRICS: dict[str, tuple[str, str, int, Any]] = {
    "peak_memory": ("Peak", "MB", MIB, max),
    "memory_allocated": ("Mean allocated", "MB", MIB, fmean),
    "memory_freed": ("Mean freed", "MB", MIB, fmean),
    "execution_time": ("Mean time", "s", 1, fmean),
}
_SNAPSHOT_COLUMNS = (
    *("timestamp", "operation", "allocated_memory", "reserved_memory"),
    *("active_memory", "inactive_memory", "device_id"),
)


def _row(result: Any) -> dict[str, Any]:
    """A result of either profiler, as a row of the results' CSV file."""
    on_cpu = hasattr(result, "peak_rss")
    peak = result.peak_rss if on_cpu else result.peak_memory_usage()
    return {
        "function_name": result.name if on_cpu else result.function_name,
        "execution_time": result.duration if on_cpu else result.execution_time,
        "memory_allocated": peak - result.snapshot_before.rss
        if on_cpu
        else result.memory_allocated,
        "memory_freed": peak - result.snapshot_after.rss if on_cpu else result.memory_freed,
        "peak_memory": peak,
        "memory_diff": result.memory_diff(),
        "tensors_created": getattr(result, "tensors_created", None),
        "tensors_deleted": getattr(result, "tensors_deleted", None),
    }


def _snapshot_row(snapshot: Any) -> dict[str, Any]:
    """As in a tracker's events, RSS fills allocated and reserved."""
    fields: dict[str, Any] = snapshot.to_dict()
    if "rss" in fields:
        fields |= {"allocated_memory": snapshot.rss, "reserved_memory": snapshot.rss}
        fields |= {"operation": "monitor", "device_id": -1}
    return fields


def _by_name(results: Iterable[Any], metric: str) -> dict[str, float]:
    if metric not in _METRICS:
        raise ValueError(f"Unknown metric {metric!r}. Use one of {', '.join(_METRICS)}.")
    *_, scale, combine = _METRICS[metric]
    values = defaultdict(list)
    for row in map(_row, results):
        values[row["function_name"]].append(row[metric] / scale)
    return {name: combine(calls) for name, calls in values.items()}


def _bars(results: Iterable[Any], metric: str) -> Bars:
    values = _by_name(results, metric)
    title, unit, *_ = _METRICS[metric]
    return Bars(f"{title}, by function", unit, values)


def _lines(results: Sequence[Any], snapshots: Sequence[Any]) -> Lines:
    points, peaks = list(snapshots), []
    for result in results:
        prefix = "snapshot" if hasattr(result, "peak_rss") else "memory"
        points += [getattr(result, f"{prefix}_{end}") for end in ("before", "after")]
        peaks += [(end.timestamp, _row(result)["peak_memory"]) for end in points[-2:]]
        # Only the height of a peak is known, not its moment, so it spans its call.
        peaks.append((points[-1].timestamp, None))
    points.sort(key=lambda point: point.timestamp)
    fields = {"Allocated": "allocated_memory", "Reserved": "reserved_memory", "Process RSS": "rss"}
    series = {
        label: [(point.timestamp, getattr(point, field, None)) for point in points]
        for label, field in fields.items()
    }
    return Lines("Memory over time", series | {"Peak in a call": peaks})


class MemoryVisualizer:
    """Plots and exports results and snapshots, by default those of `profiler`.

    Interactive figures are Plotly's, and the others Matplotlib's. With no data it is a ValueError.
    """

    def __init__(self, profiler: Any = None) -> None:
        self.profiler = profiler

    def _given(self, values: Iterable[Any] | None, attribute: str = "results") -> list[Any]:
        return list(getattr(self.profiler, attribute, ()) if values is None else values)

    def plot_memory_timeline(
        self,
        results: Sequence[Any] | None = None,
        snapshots: Sequence[Any] | None = None,
        save_path: StrPath | None = None,
        interactive: bool = True,
    ) -> Any:
        """Memory over time, with each profiled call's peak."""
        lines = _lines(self._given(results), self._given(snapshots, "snapshots"))
        return (draw_interactive if interactive else draw)([lines], save_path)

    def plot_function_comparison(
        self,
        results: Sequence[Any] | None = None,
        metric: str = "memory_allocated",
        save_path: StrPath | None = None,
        interactive: bool = True,
    ) -> Any:
        """Bars of `memory_allocated`, `memory_freed`, `peak_memory` or `execution_time`."""
        bars = _bars(self._given(results), metric)
        return (draw_interactive if interactive else draw)([bars], save_path)

    def plot_memory_heatmap(
        self, results: Sequence[Any] | None = None, save_path: StrPath | None = None
    ) -> Any:
        """Every metric of every name."""
        columns = [_by_name(self._given(results), metric) for metric in _METRICS]
        rows = {name: [column[name] for column in columns] for name in columns[0]}
        titles = [f"{title} ({unit})" for title, unit, *_ in _METRICS.values()]
        return draw([Heatmap("Memory and time, by function", titles, rows)], save_path)

    def plot_cross_rank_timeline(
        self, events: Iterable[AnyEvent], save_path: StrPath | None = None
    ) -> Any:
        """A line for each rank: the device's used memory, or else what was allocated."""
        ranks = defaultdict(list)
        for event in sorted(as_events(events), key=lambda e: (e.rank, e.timestamp_ns)):
            if event.event_type == "sample":
                used = event.device_used_bytes
                level = event.allocator_allocated_bytes if used is None else used
                ranks[f"Rank {event.rank}"].append((event.timestamp_ns / 1e9, level))
        return draw([Lines("Memory over time, by rank", ranks)], save_path)

    def create_dashboard(
        self,
        results: Sequence[Any] | None = None,
        snapshots: Sequence[Any] | None = None,
        save_path: StrPath | None = None,
    ) -> Any:
        """The timeline, and each name's peak, allocations and time, in one interactive figure."""
        results = self._given(results)
        metrics = ("peak_memory", "memory_allocated", "execution_time") if results else ()
        lines = _lines(results, self._given(snapshots, "snapshots"))
        return draw_interactive([lines, *(_bars(results, name) for name in metrics)], save_path)

    def show(self, fig: Any) -> None:
        """Display a figure of either kind."""
        show(fig)

    def export_data(
        self,
        results: Sequence[Any] | None = None,
        snapshots: Sequence[Any] | None = None,
        format: str = "csv",
        save_path: StrPath = "memory_profile_data",
    ) -> str:
        """Write files whose names start with `save_path`, and return the first one's path.

        With "json" that is one file. With "csv" there is one for results and one for snapshots.
        """
        results, snapshots = self._given(results), self._given(snapshots, "snapshots")
        stamp, points = time.strftime("%Y%m%d_%H%M%S"), list(map(_snapshot_row, snapshots))
        if format == "json":
            about = {
                "export_time": stamp,
                "num_results": len(results),
                "num_snapshots": len(points),
            }
            calls = [result.to_dict() for result in results]
            path = unused(f"{save_path}_{stamp}.json")
            write_json(path, {"metadata": about, "results": calls, "snapshots": points})
            return str(path)
        check_format(format)
        if not (results or points):
            raise ValueError("No data available for CSV export")
        paths = [unused(f"{save_path}_{part}_{stamp}.csv") for part in ("results", "snapshots")]
        if rows := list(map(_row, results)):
            write_csv(paths[0], list(rows[0]), rows)
        if points:
            write_csv(paths[1], _SNAPSHOT_COLUMNS, points)
        return str(paths[0] if results else paths[1])
