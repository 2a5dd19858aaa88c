"""Turn a file's text into data, whether it is JSON, JSON Lines or CSV."""

import ast
import csv
import io
import json
import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from stormlog._legacy.formats.events import FIELDS, TEXTS
from stormlog._legacy.formats.files import FORMULA_STARTS
from stormlog._legacy.formats.recognition import header_line, uncommented
from stormlog._storage.input import Input

_TEXT_COLUMNS = {*TEXTS, "job_id", "context", "message", "type", "name", "operation", "backend"}


def read_document(path: Path, warnings: list[str]) -> Any:
    with ExitStack() as stack:
        return parse_document(Input(path, stack), warnings)


def parse_document(source: Input, warnings: list[str]) -> Any:
    """The file's data, with a list for lines or rows. Raises ValueError, naming the file."""
    text = uncommented(source.open_text().read())
    try:
        if not text.strip():
            raise ValueError("it is empty")
        if text.lstrip().startswith(("{", "[")):
            return _json(text, source, warnings)
        return _rows(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise ValueError(f"Cannot read {source.name}: {error}.") from None


def _json(text: str, source: Input, warnings: list[str]) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and source.path.suffix != ".jsonl":
            raise ValueError(f"its JSON is cut short or damaged at line {error.lineno}") from None
    records, lines = [], text.rstrip().split("\n")
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError:
            if number < len(lines):
                raise ValueError(f"line {number} is damaged, or is not JSON") from None
            warnings.append(f"the last line of {source.path.name} is cut short")
    return records


def _rows(text: str) -> list[dict[str, Any]]:
    if (titles := header_line(text)) is None:
        raise ValueError(
            "it is neither JSON, nor CSV with columns for a timestamp and for memory."
            f" It starts with {text.lstrip()[:30]!r}"
        )
    table = text.split("\n", titles)[-1]
    delimiter = max(",;\t", key=table.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(table), delimiter=delimiter, skipinitialspace=True, strict=True)
    filled = (row for row in reader if any(cell.strip() for cell in row))
    rows = []
    try:
        header = [name.strip().lower() for name in next(filled)]
        # A versioned event has no room for a column that was added in a spreadsheet.
        known = FIELDS if "schema_version" in header else header
        for row in filled:
            if len(row) != len(header):
                raise ValueError(f"it has {len(row)} fields of {len(header)}, so may be cut short")
            cells = zip(header, row, strict=True)
            rows.append({name: _value(name, cell) for name, cell in cells if name in known})
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {titles + reader.line_num}: {error}") from None
    return rows


def _value(column: str, cell: str) -> Any:
    if column == "metadata":
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return parse(cell.strip() or "{}")
        raise ValueError("its metadata is cut short, or is not a dict of plain values")
    if column == "event_type":
        return cell.strip().lower()
    if column not in _TEXT_COLUMNS:
        with suppress(ValueError):
            return int(cell)
        with suppress(ValueError):
            # pandas and spreadsheets save a column of counters as floats, if it has gaps.
            number = float(cell)
            return int(number) if math.isfinite(number) and number.is_integer() else number
    guarded = cell.startswith("'") and cell.lstrip("'").startswith(FORMULA_STARTS)
    return cell[guarded:] if cell.strip() else None
