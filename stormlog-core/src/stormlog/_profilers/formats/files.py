"""Write 0.4's plain files, each one whole or not at all."""

import csv
import json
import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from stormlog._profilers.formats.events import FIELDS, AnyEvent, telemetry_event_to_dict
from stormlog._storage.write.user_files import drafted, stream_at

StrPath = str | os.PathLike[str]

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def drafted_in_folder(path: StrPath) -> AbstractContextManager[Path]:
    """As `drafted`, and it makes the folders above `path`."""
    if stream_at(path) is None:
        Path(path).resolve().parent.mkdir(parents=True, exist_ok=True)
    return drafted(path)


@contextmanager
def replacing(path: StrPath) -> Iterator[TextIO]:
    """Open a file that takes the place of `path` once it is written."""
    with (
        drafted_in_folder(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def new_folder(candidates: Iterator[Path]) -> Path:
    """Make the first that is not there yet. Other processes may be trying the same names."""
    while True:
        with suppress(FileExistsError):
            (folder := next(candidates)).mkdir()
            return folder


def check_format(format: str) -> None:
    if format not in ("csv", "json"):
        raise ValueError(f"Unsupported format: {format!r}. Use 'csv' or 'json'.")


def plain(data: Any) -> Any:
    """Copy users' metadata as what JSON and `ast.literal_eval` can both read back."""
    if isinstance(data, str | int | None):
        return data
    if isinstance(data, float):
        return float(data) if math.isfinite(data) else None
    if isinstance(data, Mapping):
        return {str(key): plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple | set | frozenset):
        return [plain(value) for value in data]
    if type(data).__module__ == "numpy" and hasattr(data, "tolist"):
        return plain(data.tolist())
    return str(data)


def write_json(path: StrPath, data: Any) -> None:
    with replacing(path) as file:
        json.dump(plain(data), file, indent=2)
        file.write("\n")


def write_csv(path: StrPath, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(plain(row.get(name))) for name in columns] for row in rows)


def _cell(value: Any) -> Any:
    formula = isinstance(value, str) and value.lstrip("'").startswith(FORMULA_STARTS)
    return f"'{value}" if formula else value


def write_events(path: StrPath, events: Iterable[AnyEvent], format: str) -> None:
    """Write versioned events as a JSON array or as CSV."""
    check_format(format)
    if format == "json":
        write_json(path, list(map(telemetry_event_to_dict, events)))
    else:
        write_csv(path, FIELDS, map(telemetry_event_to_dict, events))


def system_info() -> dict[str, Any]:
    """The `system` of an environment.json, as far as it is known without a framework."""
    import psutil

    memory = psutil.virtual_memory()
    return {
        "platform": platform.system(),
        "architecture": platform.machine(),
        "python_version": sys.version,
        "cpu_count": psutil.cpu_count(logical=False),
        "cpu_count_logical": psutil.cpu_count(),
        "memory_total": memory.total,
        "memory_available": memory.available,
        "memory_percent": memory.percent,
    }
