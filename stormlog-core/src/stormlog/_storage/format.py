"""The recording's format: its files, their headers and the one converter. See docs/recording.md."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import cattrs

from stormlog._errors import StormlogError
from stormlog._events import Event
from stormlog._records import Series
from stormlog._version import __version__

T = TypeVar("T")

FORMAT_VERSION = 1

RUN_FILE = "stormlog-run.json"
MANIFEST_FILE = "manifest.json"
SAMPLES = "samples-{}.csv"
EVENTS = "events-{}.jsonl"
SAMPLES_HEADER = "time_s,series,value\n"

converter = cattrs.Converter()


@attrs.frozen(kw_only=True)
class Header:
    run_id: str
    format_version: int = FORMAT_VERSION
    stormlog_version: str = __version__


@attrs.frozen(kw_only=True)
class Manifest(Header):
    """Who wrote a folder of segments, and when its clock started."""

    # "watcher" is `run` or `watch`, "recorder" is inside their job, and "block" is `record()`.
    writer: Literal["watcher", "recorder", "block"]
    host: str
    pid: int
    parent_pid: int | None = None
    rank: int | None = None
    command: str = ""
    interval_s: float
    started_unix_s: float
    # Writers that share a boot share this clock, which never jumps.
    started_monotonic_s: float
    boot_id: str | None = None


@attrs.frozen(kw_only=True)
class SeriesDeclared(Event):
    """What the number in the samples' `series` column stands for."""

    kind = "series"

    id: int
    series: Series


@attrs.frozen(kw_only=True)
class Closed(Event):
    """The writer's last record."""

    kind = "closed"


@attrs.frozen(kw_only=True)
class Dropped(Event):
    """Records that were given up because the disk did not keep pace."""

    kind = "dropped"

    count: int


def read_header(path: Path, cls: type[T]) -> T:
    """Raises StormlogError for a newer format, and OSError or ValueError for a damaged file."""
    raw: Any = json.loads(path.read_bytes())
    version = raw.get("format_version") if isinstance(raw, dict) else None
    if not isinstance(version, int):
        raise ValueError("it names no format version")
    if version > FORMAT_VERSION:
        raise StormlogError(
            f"Cannot read {path}: it uses format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade to the release that recorded it, "
            f"Stormlog {raw.get('stormlog_version', 'of a later version')}."
        )
    try:
        return converter.structure(raw, cls)
    except cattrs.BaseValidationError as error:
        raise ValueError("; ".join(cattrs.transform_error(error))) from None
