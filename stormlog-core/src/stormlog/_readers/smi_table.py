"""The cells of `nvidia-smi --query-gpu` logs, and which column holds what."""

import itertools
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

import numpy as np

from stormlog._base.errors import StormlogError
from stormlog._base.text import MIB
from stormlog._storage.foreign.table import Row

USED, FREE, TOTAL, RESERVED = "memory.used", "memory.free", "memory.total", "memory.reserved"
SIZES = (USED, FREE, TOTAL, RESERVED)
_ALIASES = {
    **dict.fromkeys(("time", "datetime", "date", "ts", "epoch"), "timestamp"),
    **dict.fromkeys(("gpu", "gpu.index", "gpu.id", "gpu.idx"), "index"),
    "gpu.name": "name",
    "gpu.uuid": "uuid",
    "gpu.bus.id": "pci.bus.id",
}
_MEMORY = re.compile(r"(?:gpu\.)?mem(?:ory)?\.(used|free|total|reserved)\.?(?:([mg])i?\.?b)?")
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?|\d(?:\.\d+)?[eE]\+?0?[0-8]) ?(?:([MG])iB)?")
_TIMESTAMP = re.compile(r"(\d{4})[/-](\d\d)[/-](\d\d)[ T](\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)")
_ZONE = re.compile(r" ?(?:Z|UTC|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)")
_EPOCH = re.compile(r"1\d{9}(?:\.\d+|\d{3})?")
# What nvidia-smi prints in place of a figure that the device does not give.
UNAVAILABLE = re.compile(r"\[[\w /']+\]|N/A|")
_SHAPES = {
    "timestamp": re.compile(f"{_TIMESTAMP.pattern}.*|{_EPOCH.pattern}"),
    "uuid": re.compile(r"(?:GPU|MIG)-[\da-f-]+"),
    "pci.bus.id": re.compile(r"[\dA-F]+:[\dA-F]{2}:[\dA-F]{2}\.\d"),
    "name": re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[A-Z]\d+G?\b)(?!$).*"),
}
_MAY_BE_MEMORY = re.compile(r"(?!.*(?:util|clock|temp|bar1|%)).*(?:mem|ram|used|[mg]i?b\b)", re.I)
_FIELD = re.compile(r"(?:power|utilization|temperature|fan|pcie|ecc|clocks\w*)\.[\w.]+(?: \[.+\])?")
# Indices, percentages and temperatures stay below this.
_LEAST_MEMORY_MIB = 110
_MOST_GPUS = 16
_ROUNDING_MIB = 2


def column_names(header: Iterable[str]) -> dict[str, tuple[int, str]]:
    """For each column, by the name that --query-gpu has for it: its place and its unit's letter."""
    columns: dict[str, tuple[int, str]] = {}
    for place, title in enumerate(header):
        name = re.sub(r"[\W_]+", ".", title.lower()).strip(".")
        if memory := _MEMORY.fullmatch(name):
            columns[f"memory.{memory[1]}"] = place, (memory[2] or "m").upper()
        else:
            columns.setdefault(_ALIASES.get(name, name), (place, ""))
    return columns


def is_header(row: Row, below: Sequence[Row]) -> bool:
    """It must head most of what follows, since a job's own log may begin with one query."""
    place = next((p for name, (p, _) in column_names(row).items() if name in SIZES), None)
    if place is None or not below:
        return place is not None and row[place].startswith("memory.")
    cells = [other[place] for other in below if len(other) > place and other != row]
    sizes = sum(bool(_SIZE.fullmatch(cell) or UNAVAILABLE.fullmatch(cell)) for cell in cells)
    return sizes >= (len(below) - below.count(row)) / 2


def has_use(columns: Iterable[str]) -> bool:
    return USED in columns or {FREE, TOTAL} <= set(columns)


def size_bytes(cell: str, unit: str) -> float:
    """NaN if the device does not give it. Raises ValueError for anything else but a size."""
    if size := _SIZE.fullmatch(cell):
        return float(size[1]) * (2**30 if (size[2] or unit) == "G" else 2**20)
    return float("nan" if UNAVAILABLE.fullmatch(cell) else "no size")


def unix_s(cell: str) -> float | None:
    """A time that names no zone, as those of nvidia-smi do not, is taken for UTC."""
    if _EPOCH.fullmatch(cell):
        return float(cell) / (1000 if cell.isdecimal() and len(cell) == 13 else 1)
    if stamp := _TIMESTAMP.match(cell):
        year, month, day, hour, minute = map(int, stamp.groups()[:5])
        start = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
        if (zone := _ZONE.match(cell, stamp.end())) and zone["sign"]:
            east = timedelta(hours=int(zone["hours"]), minutes=int(zone["minutes"] or 0))
            start = start.replace(tzinfo=timezone(east if zone["sign"] == "+" else -east))
        return start.timestamp() + float(stamp[6].replace(",", "."))
    return None


def has_zone(cell: str) -> bool:
    stamp = _TIMESTAMP.match(cell)
    return bool(_ZONE.match(cell, stamp.end()) if stamp else _EPOCH.fullmatch(cell))


def is_bare_row(row: Row) -> bool:
    """Whether nvidia-smi could have printed this with `noheader`."""
    figure = re.compile(r"[\d.]+(?: ?(?:MiB|%|W|MHz))?|P\d+|\[[\w /']+\]|N/A")
    figures = sum(bool(figure.fullmatch(cell)) for cell in row)
    labels = sum(any(shape.fullmatch(cell) for shape in _SHAPES.values()) for cell in row)
    return figures > 0 and figures + labels >= len(row) - (len(row) > 3)


def are_titles(row: Row, width: int) -> bool:
    return len(row) == width and all(re.match(r"[^\W\d]", cell) for cell in row)


def is_query(header: Row, rows: Sequence[Row]) -> bool:
    """Whether it is a header of nvidia-smi, whatever kind of values the rows have."""
    fitting = sum(len(row) == len(header) for row in rows)
    return len(header) > 1 and any(map(_FIELD.fullmatch, header)) and fitting > len(rows) / 2


def may_be_memory(title: str) -> bool:
    return bool(_MAY_BE_MEMORY.match(title))


def lack(header: Row | None) -> str:
    return f"its header does not name {USED}" if header else "it has no header"


def guess_columns(rows: Sequence[Row], header: Row | None, name: str) -> list[str]:
    """Name the columns that no header names for us, if the values leave no doubt about them."""
    cells = [
        [c for c in column if not UNAVAILABLE.fullmatch(c)] for column in zip(*rows, strict=True)
    ]
    names = [
        next(
            (n for n, shape in _SHAPES.items() if column and all(map(shape.fullmatch, column))), ""
        )
        for column in cells
    ]
    sizes = {
        place: [size_bytes(cell, "M") / 2**20 for cell in column]
        for place, column in enumerate(cells)
        if column and not names[place] and all(map(_SIZE.fullmatch, column))
    }
    fitting = [place for place in sizes if not header or may_be_memory(header[place])]
    with_units = [place for place in fitting if cells[place][0].endswith("iB")]
    # Power draw has decimals, and memory has none.
    large = [p for p in fitting if max(sizes[p]) > _LEAST_MEMORY_MIB and "." not in cells[p][0]]
    memory = sorted(with_units or large, key=lambda place: sum(sizes[place]))
    is_smi = with_units or any(
        "/" in rows[0][p] or n != "timestamp" for p, n in enumerate(names) if n
    )
    for place in sorted(sizes.keys() - {*with_units, *large}):
        if "index" not in names and _counts_gpus(sizes[place]):
            names[place] = "index"
    if len(memory) == 2 and with_units and len(set(sizes[memory[1]])) == 1 < len(rows):
        names[memory.pop()] = TOTAL
    if len(memory) != 1 or not is_smi:
        raise _unclear(names, {place: np.array(sizes[place]) for place in memory}, header, name)
    names[memory[0]] = USED
    return names


def check_total(names: list[str], used: Any, total: Any, header: Row | None, name: str) -> None:
    """While a device is idle, what is free on it is as constant as its total."""
    known = np.isfinite(used + total)
    if known.any() and (np.ptp(total[known]) or not np.ptp(used[known])):
        sizes = {names.index(USED): used[known] / MIB, names.index(TOTAL): total[known] / MIB}
        raise _unclear(names, sizes, header, name)


def _unclear(names: Row, memory: dict[int, Any], header: Row | None, name: str) -> StormlogError:
    """`memory` has the columns that may be sizes, the smallest first."""

    def option(guesses: dict[int, str]) -> str:
        named = (guesses.get(place, known or "other") for place, known in enumerate(names))
        return f"--columns {','.join(named)}"

    start = f"{name} looks like an nvidia-smi log, but {lack(header)}"
    for one, other in itertools.combinations(sorted(memory), 2):
        if _are_used_and_free(memory[one], memory[other]):
            least = memory[one][0] + memory[other][0] - _ROUNDING_MIB
            total = {place: TOTAL for place in memory if memory[place][0] >= least}
            return StormlogError(
                f"{start}. Columns {one + 1} and {other + 1} have a constant sum, so they are used"
                " and free memory. Say which is which, with"
                f" {option(total | {one: USED, other: FREE})} or"
                f" {option(total | {one: FREE, other: USED})}"
            )
    places = list(memory) or [len(names) - 1]
    examples = [dict(zip(places, (USED, FREE, TOTAL), strict=False))]
    if len(places) == 2:
        is_idle = not any(np.ptp(sizes) for sizes in memory.values())
        examples = [*examples * is_idle, {places[0]: USED, places[1]: TOTAL}]
    return StormlogError(
        f"{start}, and its values do not show which column is {USED}. Name all {len(names)} as"
        f" --query-gpu did, for example: {' or '.join(map(option, examples))}"
    )


def _are_used_and_free(one: Any, other: Any) -> bool:
    """Whether one falls as the other rises, from each row to that of the same GPU's next query."""
    for count in range(1, min(_MOST_GPUS + 1, len(one))) if len(one) == len(other) else ():
        rises, falls = one[count:] - one[:-count], other[:-count] - other[count:]
        moved = np.maximum(abs(rises), abs(falls)) > _ROUNDING_MIB
        if moved.any() and (abs(rises - falls)[moved] <= _ROUNDING_MIB).mean() > 0.9:
            return True
    return False


def _counts_gpus(values: list[float]) -> bool:
    count = len(set(values))
    return (
        1 < count <= _MOST_GPUS
        and len(values) >= count
        and all(value == (values[0] + row) % count for row, value in enumerate(values))
        and (len(values) > count or values[0] == 0)
    )
