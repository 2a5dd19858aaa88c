"""The base of the visualizers that take a profiler's or a tracker's series of levels."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.formats.files import StrPath, check_format, write_csv, write_json
from stormlog._profilers.plots.figures import Bars, Heatmap, Lines, draw, draw_interactive, show
from stormlog._profilers.profiling.listener import log
from stormlog._storage.write.user_files import default_name

Profiles = Mapping[str, Mapping[str, Any]]


def _peak_mb(profile: Mapping[str, Any]) -> float:
    return float(profile.get("peak_memory") or profile.get("peak_memory_bytes", 0) / MIB)


def _comparison(profiles: Profiles) -> list[Bars]:
    if not profiles:
        return []
    seconds = {name: profile.get("total_duration", 0.0) for name, profile in profiles.items()}
    peaks = {name: _peak_mb(profile) for name, profile in profiles.items()}
    return [Bars("Peak, by function", "MB", peaks), Bars("Total time, by function", "s", seconds)]


def _heatmap(profiles: Profiles) -> list[Heatmap]:
    rows = {
        name: [
            _peak_mb(profile),
            profile.get("total_memory_used") or profile.get("total_memory_delta", 0) / MIB,
            profile.get("total_duration", 0.0),
            profile.get("calls", 0),
        ]
        for name, profile in profiles.items()
    }
    columns = ("Peak (MB)", "Net change (MB)", "Total time (s)", "Calls")
    return [Heatmap("Memory and time, by function", columns, rows)] if rows else []


def _profiles(results: Any) -> Profiles:
    return getattr(results, "function_profiles", {})


def _on_host(results: Any) -> bool:
    return getattr(results, "memory_source", None) == "process_rss"


class SeriesVisualizer:
    # The bytes in one unit of a result's `memory_usage`.
    _UNIT: int

    def __init__(self, style: str = "default", figure_size: tuple[float, float] = (12, 8)) -> None:
        self.style, self.figure_size = style, figure_size

    def _levels(self, results: Any) -> list[tuple[float, float]]:
        """Times and bytes."""
        # JAX's results count in bytes, whichever visualizer they are given to.
        unit = 1 if hasattr(results, "peak_memory_bytes") else self._UNIT
        if hasattr(results, "memory_usage"):
            usage = list(results.memory_usage)
            times = getattr(results, "timestamps", range(len(usage)))
            return [(when, level * unit) for when, level in zip(times, usage, strict=False)]
        field = "device_memory_bytes" if unit == 1 else "gpu_memory_mb"
        return [(each.timestamp, getattr(each, field) * unit) for each in results.snapshots]

    def _timeline(self, results: Any) -> list[Lines]:
        if not (levels := self._levels(results)):
            return []
        series = {"Process RSS" if _on_host(results) else "Device": levels}
        # It may lie between two snapshots, at a moment that is not known.
        if peak_mb := getattr(results, "peak_memory_mb", getattr(results, "peak_memory", None)):
            series["Peak"] = [(levels[end][0], peak_mb * MIB) for end in (0, -1)]
        return [Lines("Memory over time", series)]

    def _present(self, panels: list[Any], save_path: StrPath | None, interactive: bool) -> Any:
        if not panels:
            log.warning("There is nothing to plot.")
            return None
        if interactive:
            figure = draw_interactive(panels, save_path)
        else:
            figure = draw(panels, save_path, style=self.style, size=self.figure_size)
        if save_path is None:
            show(figure)
        return figure

    def plot_memory_timeline(
        self, results: Any, interactive: bool = False, save_path: StrPath | None = None
    ) -> Any:
        """Memory over time, and its peak."""
        return self._present(self._timeline(results), save_path, interactive)

    def plot_function_comparison(
        self, function_profiles: Profiles, save_path: StrPath | None = None
    ) -> Any:
        """Each name's peak and time."""
        return self._present(_comparison(function_profiles), save_path, False)

    def create_memory_heatmap(self, results: Any, save_path: StrPath | None = None) -> Any:
        """Each name's totals, or for a result with no names, the level in each tenth of the run."""
        panels = _heatmap(_profiles(results))
        if not panels and (levels := self._levels(results)):
            size, rows = -(-len(levels) // 10), {}
            for start in range(0, len(levels), size):
                part = [level / MIB for _, level in levels[start : start + size]]
                label = f"From {levels[start][0] - levels[0][0]:.2f} s"
                rows[label] = [max(part), sum(part) / len(part), min(part)]
            panels = [
                Heatmap("Memory, by time", ("Highest (MB)", "Mean (MB)", "Lowest (MB)"), rows)
            ]
        return self._present(panels, save_path, False)

    def create_interactive_dashboard(self, results: Any, port: int = 8050) -> None:
        """Serve the timeline and the comparison to this machine only, until Ctrl+C."""
        from wsgiref.simple_server import make_server

        panels: list[Lines | Bars] = [*self._timeline(results), *_comparison(_profiles(results))]
        page = draw_interactive(panels).to_html().encode()

        def respond(request: object, start: Any) -> list[bytes]:
            start("200 OK", [("Content-Type", "text/html; charset=utf-8")])
            return [page]

        with make_server("127.0.0.1", port, respond) as server, suppress(KeyboardInterrupt):
            print(
                f"Dashboard at http://127.0.0.1:{server.server_port}/", file=sys.stderr, flush=True
            )
            server.serve_forever()

    def save_plots(self, results: Any, output_dir: StrPath = "./plots/") -> None:
        """Write timeline.png, heatmap.png and, if there are names, function_comparison.png."""
        with default_name(Path(output_dir, "timeline.png")) as path:
            self.plot_memory_timeline(results, save_path=path)
        with default_name(Path(output_dir, "heatmap.png")) as path:
            self.create_memory_heatmap(results, path)
        if profiles := _profiles(results):
            with default_name(Path(output_dir, "function_comparison.png")) as path:
                self.plot_function_comparison(profiles, path)

    def export_data(self, results: Any, output_path: StrPath, format: str = "csv") -> None:
        """Write a row for each snapshot or sample, as "csv" or "json"."""
        check_format(format := format.lower())
        if not (rows := self._rows(results)):
            log.warning("There is nothing to export.")
        elif format == "csv":
            write_csv(output_path, list(rows[0]), rows)
        else:
            totals = {
                f"{name}_mb": getattr(results, f"{name}_mb", getattr(results, name, None))
                for name in ("peak_memory", "average_memory")
            }
            kept = ("total_allocations", "memory_source", "device_memory_available", "unmeasured")
            totals |= {name: getattr(results, name) for name in kept if hasattr(results, name)}
            write_json(output_path, totals | {"snapshots": rows})

    def _rows(self, results: Any) -> list[dict[str, Any]]:
        on_host, snapshots, rows = _on_host(results), getattr(results, "snapshots", None), []
        for index, (when, level) in enumerate(self._levels(results)):
            snapshot, host_mb = snapshots and snapshots[index], level / MIB if on_host else None
            rows.append(
                {
                    "timestamp": when,
                    "name": getattr(snapshot, "name", "sample"),
                    "gpu_memory_mb": 0.0 if on_host else level / MIB,
                    "cpu_memory_mb": getattr(snapshot, "cpu_memory_mb", host_mb),
                    "num_tensors": getattr(snapshot, "num_tensors", 0),
                    "device_memory_available": not on_host,
                }
            )
        return rows
