"""Tell 0.4's files and folders by their content."""

import re
from contextlib import suppress
from pathlib import Path

from stormlog._storage.foreign.input import HEAD_BYTES, Input

FORMAT_NAME = "Stormlog 0.4"

_LEVELS = (
    r"allocator_allocated_bytes|memory_allocated|memory_mb|allocated_memory|cpu_memory_(?:mb|bytes)"
)
_MOST_TITLE_LINES = 10
_COMMENTS = re.compile(r"(?:\s*(?:#|//|```).*\n)+(?=\s*[\[{])")
_JSON_START = r'\s*(?:\[\s*)?\{\s*"'
# All the words of one entry show that a JSON file is 0.4's.
_JSON_SIGNS = (
    (r'"timestamp(?:_ns)?"\s*:\s*\d', rf'"(?:{_LEVELS})"\s*:'),
    (r'"memory_usage"\s*:\s*\[',),
    (r'"peak_memory(?:_mb)?"\s*:', r'"average_memory(?:_mb)?"\s*:'),
    (r'\A\s*\{\s*"timestamps"\s*:\s*\[',),
    (r'"(?:num_snapshots|optimization_score|allocator_allocated_bytes)"\s*:',),
)
_MANIFEST_SIGNS = {
    "sink": b"stormlog.append_only_telemetry_sink",
    "OOM bundle": b'"events.json"',
    "diagnose bundle": b'"risk_detected"',
}
# Files that say little alone, so that their folder is read in their place.
PARTS = {"manifest.json", "rollups.json", "report.json", "metadata.json", "environment.json"}
PARTS |= {"events.json", "telemetry_timeline.json", "diagnostic_summary.json"}


def recognises(source: Input) -> bool:
    path, text = source.path, uncommented(source.text_head)
    if path.is_dir():
        return bool(folder_kind(path) or bundles_in(path))
    if path.name in PARTS and folder_kind(path.parent):
        return True
    if re.match(_JSON_START, text):
        return any(all(re.search(sign, text) for sign in signs) for signs in _JSON_SIGNS)
    return header_line(text) is not None


def uncommented(text: str) -> str:
    """Blank the comments and the code fence around JSON, so that its lines keep their numbers."""
    if not (found := _COMMENTS.match(text)):
        return text
    return "\n" * found[0].count("\n") + text[found.end() :].rstrip().removesuffix("```")


def column_name(title: str) -> str:
    return title.strip().strip('"').lower().replace(" ", "_")


def header_line(text: str) -> int | None:
    """Where a CSV file's header is. People put a title above it."""
    for number, line in enumerate(text[:HEAD_BYTES].split("\n")[:_MOST_TITLE_LINES]):
        columns = set(map(column_name, re.split("[,;\t]", line)))
        has_time = not columns.isdisjoint(("timestamp", "timestamp_ns"))
        if has_time and any(re.fullmatch(_LEVELS, name) for name in columns):
            return number
    return None


def folder_kind(folder: Path) -> str | None:
    with suppress(OSError), (folder / "manifest.json").open("rb") as file:
        head = file.read(HEAD_BYTES)
        for kind, sign in _MANIFEST_SIGNS.items():
            if sign in head:
                return kind
    return "sink" if any(folder.glob("segment-[0-9]*.jsonl")) else None


def bundles_in(folder: Path) -> list[Path]:
    """The bundles directly inside a folder, oldest first."""
    found = [path.parent for path in folder.glob("*/manifest.json")]
    bundles = [path for path in found if folder_kind(path) not in (None, "sink")]
    return sorted(
        bundles, key=lambda path: (re.findall(r"\d{8}.\d{6}", path.name), path.stat().st_mtime_ns)
    )
