"""Find and parse the files in which a writer's samples and events are.

This is plain Python, since it also runs in the job and the watcher, which load no NumPy.
read/sample_rows.py parses samples in bulk, for the analysis.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from stormlog._model.format import EVENTS, LONGEST_S, SAMPLES
from stormlog._process.originals import open, os
from stormlog._storage.foreign.parsing import parse_json

# Time, series, value, and the line as it was written.
Row = tuple[float, int, float, bytes]
# An event, as JSON has it.
Fields = dict[str, Any]

_ROLLUP = "-rollup"
NAME = re.compile(
    "|".join(
        re.escape(pattern).replace(r"\{\}", rf"\d{{6,}}(?:{_ROLLUP}|-\d{{6}})?")
        for pattern in (SAMPLES, EVENTS)
    )
)
_BATCH_BYTES = 8192


def current(folder: Path, pattern: str) -> list[Path]:
    """In order. A roll-up stands for all the segments up to its number, even if they linger."""
    paths = on_disk(folder, pattern)
    start = max((index for index, path in enumerate(paths) if is_rollup(path)), default=0)
    return paths[start:]


def on_disk(folder: Path, pattern: str) -> list[Path]:
    start = pattern.partition("{}")[0]
    names = filter(NAME.fullmatch, os.listdir(folder))
    paths = [folder / name for name in names if name.startswith(start)]
    return sorted(paths, key=lambda path: (_number(path), is_rollup(path), path.name))


def _number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def is_rollup(path: Path) -> bool:
    return path.stem.endswith(_ROLLUP)


def rollup_up_to(path: Path) -> Path:
    """The name of the roll-up that stands for this segment and all before it."""
    return path.with_stem(f"{path.stem.partition('-')[0]}-{_number(path):06}{_ROLLUP}")


def rows(paths: Iterable[Path]) -> Iterator[Row]:
    for path in paths:
        with open(path, "rb") as file:
            yield from parse_rows(line for line in file if line.endswith(b"\n"))


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        try:
            time_s, series, value = line.split(b",")
            yield float(time_s), int(series), float(value), line
        except ValueError:  # the header, or damage
            continue


def events(paths: Iterable[Path]) -> Iterator[Fields]:
    """Those that are whole, a few at a time."""
    for path in paths:
        with open(path, "rb") as file:
            while lines := file.readlines(_BATCH_BYTES):
                yield from parse_events(b"".join(lines).decode(errors="replace"))[0]


def parse_events(text: str) -> tuple[list[Fields], int]:
    """The events that are whole, and how many others there are."""
    *lines, torn = text.split("\n")
    records = _parse_lines(list(filter(str.strip, lines)))
    whole = list(filter(_is_event, records))
    return whole, len(records) - len(whole) + bool(torn)


def _parse_lines(lines: list[str]) -> list[Any]:
    """None for a damaged line. As one array they share their keys, which halves time and memory."""
    with suppress(ValueError):
        if len(records := parse_json(f"[{','.join(lines)}]")) == len(lines):
            return list(records)
    return list(map(_parse_line, lines))


def _parse_line(line: str) -> Any:
    with suppress(ValueError):
        return parse_json(line)


def _is_event(fields: Any) -> bool:
    try:
        return isinstance(fields["kind"], str) and abs(fields["time_s"]) < LONGEST_S
    except (KeyError, TypeError):
        return False


def encoded(fields: Fields) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def joined(lines: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, it does not hold each line as an object, at ten times the memory."""
    text = BytesIO()
    text.writelines(lines)
    return text.getvalue()
