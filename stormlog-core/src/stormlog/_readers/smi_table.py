"""The cells of `nvidia-smi --query-gpu` logs, and which column holds what."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone

from stormlog._errors import StormlogError
from stormlog._storage.table import Row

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
_EPOCH = re.compile(r"1\d{9}(?:\.\d+|\d{3})?")
# What nvidia-smi prints in place of a figure that the device does not give.
UNAVAILABLE = re.compile(r"\[[\w /']+\]|N/A|")
_SHAPES = {
    "timestamp": re.compile(f"{_TIMESTAMP.pattern}.*|{_EPOCH.pattern}"),
    "uuid": re.compile(r"(?:GPU|MIG)-[\da-f-]+"),
    "pci.bus.id": re.compile(r"[\dA-F]+:[\dA-F]{2}:[\dA-F]{2}\.\d"),
    "name": re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[A-Z]\d+G?\b)(?!$).*"),
}
# Indices, percentages and temperatures stay below this.
_LEAST_MEMORY_MIB = 110
_MOST_GPUS = 16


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
    """nvidia-smi names no time zone, so its clock is taken for UTC."""
    if _EPOCH.fullmatch(cell):
        return float(cell) / (1000 if cell.isdecimal() and len(cell) == 13 else 1)
    if stamp := _TIMESTAMP.match(cell):
        year, month, day, hour, minute = map(int, stamp.groups()[:5])
        start = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
        return start.timestamp() + float(stamp[6].replace(",", "."))
    return None


def is_bare_row(row: Row) -> bool:
    """Whether nvidia-smi could have printed this with `noheader`."""
    figure = re.compile(r"[\d.]+(?: ?(?:MiB|%|W|MHz))?|P\d+|\[[\w /']+\]|N/A")
    figures = sum(bool(figure.fullmatch(cell)) for cell in row)
    labels = sum(any(shape.fullmatch(cell) for shape in _SHAPES.values()) for cell in row)
    return figures > 0 and figures + labels >= len(row) - (len(row) > 3)


def guess_columns(rows: Sequence[Row], name: str) -> list[str]:
    """Name the columns of a log with no header, if its values leave no doubt about them."""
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
    with_units = [place for place in sizes if cells[place][0].endswith("iB")]
    # Power draw has decimals, and memory has none.
    large = [p for p in sizes if max(sizes[p]) > _LEAST_MEMORY_MIB and "." not in cells[p][0]]
    memory = sorted(with_units or large, key=lambda place: sum(sizes[place]))
    is_smi = with_units or any(
        "/" in rows[0][p] or n != "timestamp" for p, n in enumerate(names) if n
    )
    if len(memory) == 2 and with_units and len(set(sizes[memory[1]])) == 1 < len(rows):
        names[memory.pop()] = TOTAL
    if len(memory) != 1 or not is_smi:
        raise StormlogError(
            f"{name} looks like an nvidia-smi log, but it has no header, and its values do not show"
            f" which column is memory.used. Name all {len(names)} as --query-gpu did, for example:"
            f" --columns {_example(names, memory)}"
        )
    names[memory[0]] = USED
    for place in sizes.keys() - {*with_units, *large}:
        if "index" not in names and _counts_gpus(sizes[place]):
            names[place] = "index"
    return names


def _counts_gpus(values: list[float]) -> bool:
    count = len(set(values))
    return (
        1 < count <= _MOST_GPUS
        and len(values) >= count
        and all(value == (values[0] + row) % count for row, value in enumerate(values))
        and (len(values) > count or values[0] == 0)
    )


def _example(names: list[str], memory: list[int]) -> str:
    guesses = dict(zip(memory or [len(names) - 1], (USED, FREE, TOTAL), strict=False))
    if len(memory) == 2:
        guesses[memory[1]] = TOTAL
    return ",".join(guesses.get(place, name or "other") for place, name in enumerate(names))
