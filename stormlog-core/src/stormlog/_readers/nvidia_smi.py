"""Read the CSV logs of `nvidia-smi --query-gpu`."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

import attrs
import numpy as np

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._base.errors import StormlogError
from stormlog._base.text import counted
from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Device
from stormlog._readers import smi_table
from stormlog._readers.smi_gpus import Gpu, add_gpus, filled_in
from stormlog._readers.smi_table import FREE, RESERVED, TOTAL, USED
from stormlog._storage.foreign.input import Input
from stormlog._storage.foreign.reader import Reader
from stormlog._storage.foreign.table import (
    DELIMITERS,
    MOST_TITLE_LINES,
    AmbiguousNumberError,
    Row,
    decimal_mark,
    is_filler,
    plain_number,
    rows_of,
)
from stormlog._storage.read.draft import Draft

_LONGEST_LINE = 2**16
_MOST_GPUS = 4096
_SERIES = {USED: series_names.USED, FREE: series_names.FREE, RESERVED: series_names.DRIVER_RESERVE}
_IDENTITY = ("index", "uuid", "pci.bus.id", "name")
# One query's rows, one for each GPU, come within this time of each other.
_SAME_QUERY_S = 0.25


@attrs.frozen
class _Layout:
    delimiter: str
    decimal_mark: str | None
    # The number of lines above the first row, the header among them if there is one.
    skipped: int
    header: Row | None
    # To guess the columns from, if the header does not name them as nvidia-smi does.
    first_rows: list[Row]


def _layout(source: Input) -> _Layout | None:
    lines = source.text_head.splitlines()
    lines = lines[:-1] if len(lines) > 100 else lines
    for delimiter in sorted(DELIMITERS, key=source.text_head.count, reverse=True):
        rows = list(rows_of((line[:2000] for line in lines), delimiter))
        mark = decimal_mark(rows, delimiter)
        rows = [[plain_number(cell, mark or ".") for cell in row] for row in rows]
        for number, row in enumerate(rows[:MOST_TITLE_LINES], 1):
            if smi_table.is_header(row, [other for other in rows[number:] if any(other)]):
                return _Layout(delimiter, mark, number, row, [])
        filled = [row for row in rows if any(row)]
        bare = [row for row in filled if smi_table.is_bare_row(row)]
        if bare:
            width, count = Counter(map(len, bare)).most_common(1)[0]
            titles = min(rows.index(bare[0]), MOST_TITLE_LINES)
            header = next((row for row in rows[:titles][::-1] if any(row)), None)
            header = header if header and smi_table.are_titles(header, width) else None
            if count > (len(filled) - filled.count(header or [])) / 2:
                usual = [row for row in bare if len(row) == width]
                return _Layout(delimiter, mark, titles, header, usual)
        if filled and smi_table.is_query(filled[0], filled):
            return _Layout(delimiter, mark, rows.index(filled[0]) + 1, filled[0], [])
    return _Layout(",", ".", 0, None, []) if source.columns and lines else None


def _lines(file: TextIO) -> Iterator[str]:
    """A line that is too long to be a row stands as one that fits no column."""
    while line := file.readline(_LONGEST_LINE):
        is_long = False
        while len(line) == _LONGEST_LINE and not line.endswith("\n"):
            line, is_long = file.readline(_LONGEST_LINE), True
        yield "too long" if is_long else line


def _is_table(source: Input) -> bool:
    """A job's own log may be mostly numbers too."""
    return _layout(source) is not None and bool(source.columns or not parse_oom(source.text_head))


def _names(source: Input, layout: _Layout, draft: Draft) -> Row:
    shown = layout.header or next(iter(layout.first_rows), None)
    if source.columns and shown and len(source.columns) != len(shown):
        raise StormlogError(
            f"--columns names {counted(len(source.columns), 'column')}, but {source.name} has"
            f" {len(shown)}."
        )
    names = source.columns or layout.header or []
    if not source.columns and layout.header and not any(map(smi_table.may_be_memory, names)):
        raise StormlogError(
            f"{source.name} has no memory column: its header names {', '.join(names)[:200]}. To log"
            f" memory, give nvidia-smi --query-gpu=timestamp,index,{USED},{TOTAL}"
        )
    if layout.first_rows and not source.columns:
        names = smi_table.guess_columns(layout.first_rows, layout.header, source.name)
        draft.note(
            f"{smi_table.lack(layout.header).capitalize()}, and column {names.index(USED) + 1} was"
            f" taken for {USED}. If that is wrong, name the columns with --columns."
        )
    if not smi_table.has_use(smi_table.column_names(names)):
        raise StormlogError(
            f"The columns of {source.name} include neither {USED} nor both {FREE} and {TOTAL}."
        )
    return names


def _read(source: Input) -> Recording:
    draft, layout = Draft(source, READER.name), _layout(source)
    assert layout is not None
    names = _names(source, layout, draft)
    columns = smi_table.column_names(names)
    sizes = {name: columns[name] for name in smi_table.SIZES if name in columns}
    identity = {name: columns[name][0] for name in _IDENTITY if name in columns}
    clock = columns["timestamp"][0] if "timestamp" in columns else None

    # For each row: which GPU it names, its time, and its sizes.
    table, gpus = array("d"), dict[tuple[str, ...], int]()
    bad_count, first_bad, is_local = 0, None, True
    rows = enumerate(rows_of(_lines(source.open_text()), layout.delimiter), 1)
    for number, row in itertools.islice(rows, layout.skipped, None):
        if row == layout.header or is_filler(row):
            continue
        try:
            if len(row) < len(names) or any(row[len(names) :]):
                raise ValueError
            values = [
                smi_table.size_bytes(plain_number(row[place], layout.decimal_mark), unit)
                for place, unit in sizes.values()
            ]
            stamp = "" if clock is None else plain_number(row[clock], layout.decimal_mark or ".")
            time_s = smi_table.unix_s(stamp)
        except AmbiguousNumberError as error:
            raise StormlogError(f"Cannot read {source.name}: line {number:,}: {error}.") from None
        except ValueError:
            bad_count, first_bad = bad_count + 1, first_bad or number
            continue
        is_local = is_local and not smi_table.has_zone(stamp)
        gpu = gpus.setdefault(tuple(row[place] for place in identity.values()), len(gpus))
        if gpu >= _MOST_GPUS:
            raise StormlogError(
                f"Cannot read {source.name}: its columns {', '.join(identity)} name more than the"
                f" limit of {_MOST_GPUS:,} GPUs. If they hold something else, use --columns."
            )
        table.extend((gpu, math.nan if time_s is None else time_s, *values))
    if not table:
        cause = f"line {first_bad:,} does not fit its columns" if first_bad else "it has no rows"
        raise StormlogError(f"Cannot read {source.name} as an nvidia-smi log: {cause}.")
    if bad_count:
        draft.partial(
            f"{counted(bad_count, 'row')} cut short or damaged, first on line {first_bad:,}"
        )

    which, times_s, *levels = np.frombuffer(table).reshape(-1, 2 + len(sizes)).T
    by_name = dict(zip(sizes, levels, strict=True))
    labels = [dict(zip(identity, values, strict=True)) for values in gpus]
    if layout.first_rows and not source.columns and TOTAL in by_name:
        smi_table.check_total(names, by_name[USED], by_name[TOTAL], layout.header, source.name)
    draft.figures["rows"] = len(which)
    add_gpus(
        draft, list(_gpus(draft, labels, which, filled_in(times_s), by_name)), is_local=is_local
    )
    return draft.finish()


def _gpus(
    draft: Draft, labels: list[dict[str, str]], which: Any, unix_s: Any, sizes: dict[str, Any]
) -> Iterator[Gpu]:
    if USED not in sizes:
        sizes[USED] = sizes[TOTAL] - sizes[FREE]
    if labels[0].keys() <= {"name"} and (places := _places_in_query(unix_s)) is not None:
        firsts = np.unique(places, return_index=True)[1]
        labels, which = [labels[int(which[row])] for row in firsts], places
        draft.note(f"It has no index column. Its times show {len(labels)} GPUs, taken in order.")
    for number, label in enumerate(labels):
        own, name = which == number, f"nvml:{label.get('index', number)}"
        total = np.nan_to_num(sizes[TOTAL][own]).max() if TOTAL in sizes else 0
        device = Device(
            name=name,
            capacity_bytes=int(total) or None,
            model=label.get("name"),
            uuid=label.get("uuid"),
        )
        levels = {_SERIES[column]: sizes[column][own] for column in _SERIES if column in sizes}
        yield Gpu(device=device, unix_s=unix_s[own], sizes=levels)


def _places_in_query(times_s: Any) -> Any:
    """Each row's place among those of its query, if the times show several rows to a query."""
    gaps_s = abs(np.diff(times_s))
    if not gaps_s.any():
        return None
    between = gaps_s > min(np.quantile(gaps_s, 0.95) / 3, _SAME_QUERY_S)
    starts = np.flatnonzero(np.append(True, between))
    lengths = np.diff(starts, append=len(times_s))
    usual = int(np.bincount(lengths).argmax())
    if not 1 < usual <= _MOST_GPUS or len(starts) < 2 or (lengths == usual).mean() < 0.6:
        return None
    places = np.arange(len(times_s)) - np.repeat(starts, lengths)
    # The log may begin in the middle of a query.
    places[: lengths[0]] += max(usual - lengths[0], 0)
    return places % usual


READER = Reader(name="nvidia-smi log", recognises=_is_table, read=_read)
