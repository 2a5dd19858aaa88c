"""A view as lines of text. A row is drawn only when asked for, since there can be thousands."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
from rich.cells import cell_len
from rich.text import Text

from stormlog._analysis.live.follow import View
from stormlog._analysis.live.gauges import DeviceGauge, Level, ProcessGauge
from stormlog._base.blocks import Block, line
from stormlog._base.text import printable, size
from stormlog._reports.layout import finding_blocks, headline

# With the full block, neighbouring rows would run together.
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇", "_.-=+*#"
_GAP = "  "
_WIDEST_CELL = 24
_NARROWEST_HISTORY, _WIDEST_HISTORY = 8, 100
_NEARLY_FULL = 0.9


@attrs.frozen
class _Row:
    # A header that starts with ">" is of a right-aligned column. One of empty cells is left out.
    cells: dict[str, str]
    level: Level
    style: str = ""
    remark: str = ""


class LiveTable:
    def __init__(self, rows: Sequence[_Row], until_s: float) -> None:
        self._rows, self._until_s = rows, until_s
        self._widths = {
            header: max(min(widest, _WIDEST_CELL), len(header.lstrip(">")))
            for header in (rows[0].cells if rows else ())
            if (widest := max(cell_len(row.cells[header]) for row in rows))
        }
        self._remark_width = max((cell_len(row.remark) for row in rows), default=0)

    def __len__(self) -> int:
        return len(self._rows)

    def header(self, width: int) -> Text:
        line = self._cells({header: header.lstrip(">") for header in self._widths})
        columns = self._history_width(width)
        line.append("History".ljust(columns) * bool(columns))
        line.append(f"{_GAP}Command" * bool(self._remark_width))
        return _cut(line, width)

    def line(self, index: int, width: int, *, ascii_only: bool = False) -> Text:
        row = self._rows[index]
        line = self._cells(row.cells)
        line.style = row.style
        if columns := self._history_width(width):
            levels = row.level.history(columns, self._until_s)
            line.append(sparkline(levels, _ASCII_BLOCKS if ascii_only else _BLOCKS), "cyan")
        line.append(f"{_GAP}{row.remark}", "dim")
        return _cut(line, width)

    def _cells(self, cells: dict[str, str]) -> Text:
        line = Text()
        for header, width in self._widths.items():
            cell = Text(cells[header], overflow="ellipsis")
            cell.align("right" if header.startswith(">") else "left", width)
            line.append(cell.plain + _GAP)
        return line

    def _history_width(self, width: int) -> int:
        room = width - sum(self._widths.values()) - len(_GAP) * len(self._widths)
        if not self._until_s or room < _NARROWEST_HISTORY:
            return 0
        for_remark = min(self._remark_width + len(_GAP), room // 2) if self._remark_width else 0
        return min(max(room - for_remark, _NARROWEST_HISTORY), _WIDEST_HISTORY)


def _cut(line: Text, width: int) -> Text:
    line.truncate(width)
    line.rstrip()
    return line


def sparkline(levels: Sequence[float | None], blocks: str = _BLOCKS) -> str:
    """It starts from zero, so that a ripple does not look like a leak."""
    step = (max(filter(None, levels), default=0) or 1) / (len(blocks) - 1)
    return "".join(" " if v is None else blocks[max(round(v / step), 0)] for v in levels)


def tables(view: View) -> dict[str, LiveTable]:
    now = ">Now" if view.is_live else ">Last"
    has_hosts = len({gauge.host for gauge in view.devices}) > 1
    ranks = [g for g in view.processes if g.process.role == "main" and g.process.rank is not None]
    others = [g for g in view.processes if g.process.role != "main" or g.process.rank is None]
    # A rank that has gone is news, and a worker that has gone is not.
    attempt = max((gauge.process.restart for gauge in ranks), default=0)
    ranks.sort(key=lambda g: (g.process.restart < attempt, not g.state, -g.peak_bytes))
    others.sort(key=lambda g: (bool(g.state), -g.peak_bytes))
    rows = {
        "devices": [_device_row(gauge, now, has_hosts) for gauge in view.devices],
        "ranks": [_rank_row(gauge, has_hosts) for gauge in ranks],
        # A file may name no process.
        "processes": [_process_row(gauge, has_hosts) for gauge in others if gauge.process.pid],
    }
    return {name: LiveTable(own, view.report.duration_s) for name, own in rows.items()}


def _device_row(gauge: DeviceGauge, now: str, has_hosts: bool) -> _Row:
    share = gauge.level.last / gauge.capacity_bytes if gauge.capacity_bytes else None
    cells = {
        "Device": device_name(gauge),
        "Host": printable(gauge.host) * has_hosts,
        "State": gauge.state,
        now: size(gauge.level.last),
        ">Full": "" if share is None else f"{share:.0%}",
        ">Peak": size(gauge.peak_bytes),
        ">Whole device": "" if gauge.used_bytes is None else size(gauge.used_bytes),
        ">Capacity": size(gauge.capacity_bytes),
    }
    return _Row(cells, gauge.level, "bold red" if (share or 0) >= _NEARLY_FULL else "")


def device_name(gauge: DeviceGauge) -> str:
    return printable(gauge.name) + " (whole device)" * gauge.is_whole


def _rank_row(gauge: ProcessGauge, has_hosts: bool) -> _Row:
    process = gauge.process
    names = {"Rank": str(process.rank), "PID": str(process.pid or "")}
    return _holder_row(gauge, names, has_hosts)


def _process_row(gauge: ProcessGauge, has_hosts: bool) -> _Row:
    process = gauge.process
    names = {"Process": str(process.pid), "Rank": "" if process.rank is None else str(process.rank)}
    words = (Path(word).name if word.startswith("/") else word for word in process.command.split())
    return attrs.evolve(_holder_row(gauge, names, has_hosts), remark=printable(" ".join(words)))


def _holder_row(gauge: ProcessGauge, names: dict[str, str], has_hosts: bool) -> _Row:
    cells = names | {
        "Host": printable(gauge.process.host) * has_hosts,
        "State": gauge.state,
        ">RAM": size(gauge.resident.last) if gauge.resident else "",
        ">RAM peak": "" if gauge.on_devices else size(gauge.peak_bytes),
        ">Device": size(gauge.on_devices.last) if gauge.on_devices else "",
        ">Peak": size(gauge.peak_bytes) if gauge.on_devices else "",
        ">Steps": "" if gauge.steps is None else f"{gauge.steps:,}",
    }
    level = gauge.on_devices or gauge.resident
    assert level
    return _Row(cells, level, "dim" * bool(gauge.state))


def heading(view: View) -> list[Block]:
    return [headline(view.report), line(view.report.command, "dim")]


def findings(view: View) -> Iterator[Block]:
    for finding in view.report.findings:
        yield from finding_blocks(finding)
    if not view.report.findings:
        yield line("None so far." if view.is_live else "None.", "dim", 2)
    yield from (line(note, "dim", 2) for note in view.report.notes)
