"""The format of docs/reference/recording.md: its files, their headers and the one converter."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import cattrs

from stormlog._base.errors import StormlogError
from stormlog._base.version import __version__
from stormlog._model.events import Event
from stormlog._model.records import Series

T = TypeVar("T")

FORMAT_VERSION = 1

RUN_FILE = "stormlog-run.json"
# Written by _capture/boot/sitecustomize.py.
NO_RECORDER_FILE = "no-recorder.txt"
# Every process of a run may come to warn. The first to create this file does.
FORECAST_FILE = "forecast-given"
RETRIES_FILE = "retries-told"
# Empty files, whose names carry what a forecast needs from another process.
NOTES_FOLDER = "notes"
NOTE = re.compile(r"(?P<key>\d+-\d+)-(?P<pid>\d+)-(?P<figure>\d+)-(?P<until>\d+)")
MANIFEST_FILE = "manifest.json"
SAMPLES = "samples-{}.csv"
EVENTS = "events-{}.jsonl"
# While a writer enforces the cap: an empty file for each other one that has begun a segment.
INBOX = "inbox"
SAMPLES_HEADER = "time_s,series,value\n"

converter = cattrs.Converter(unstruct_collection_overrides={frozenset: sorted})

_LARGEST_HEADER_BYTES = 2**24
# Far above any measurement, and far enough below a float's range for sums and products.
_LARGEST_NUMBER = 1e60
# No run lasts this long.
LONGEST_S = 1e10


def _bounded(value: Any, cls: Any) -> Any:
    if not abs(number := cls(value)) < _LARGEST_NUMBER:
        raise ValueError("the number is out of range")
    return number


converter.register_structure_hook(int, _bounded)
converter.register_structure_hook(float, _bounded)
_unbounded = cache(cattrs.Converter)


def converter_for(cls: type) -> cattrs.Converter:
    """A plugin's own class may hold any number, such as a hash, since we compute with none."""
    return converter if cls.__module__.startswith("stormlog.") else _unbounded()


@attrs.frozen(kw_only=True)
class Header:
    run_id: str
    format_version: int = FORMAT_VERSION
    stormlog_version: str = __version__
    # The scheduler's or the user's name for the job, if it has one.
    job: str | None = None

    @property
    def launch_name(self) -> str:
        """What the hosts of one launch have in common, as has a later run at the same address."""
        return self.run_id.partition("+")[0]


@attrs.frozen(kw_only=True)
class Placement:
    """What a launcher's variables say of a process, or of the rank that it descends from."""

    rank: int
    world_size: int | None = None
    local_rank: int | None = None
    # TensorFlow's "chief", "worker", "ps" or "evaluator".
    task: str | None = None
    restart: int = 0
    given_by: str | None = None


@attrs.frozen(kw_only=True)
class Manifest(Header):
    """Who wrote a folder of segments, and when its clock started."""

    # "watcher" is `run` or `watch`, "recorder" is inside their job, and "block" is `record()`.
    writer: Literal["watcher", "recorder", "block"]
    host: str
    pid: int
    parent_pid: int | None = None
    # Tells apart the processes that have had this pid.
    birth: int | None = None
    rank: int | None = None
    placement: Placement | None = None
    command: str = ""
    interval_s: float
    started_unix_s: float
    # Writers that share a boot share this clock, which never jumps.
    started_monotonic_s: float
    boot_id: str | None = None
    # How far this host's clock was ahead of the one that dates the recording's files.
    ahead_of_disk_s: float | None = None

    @property
    def order(self) -> tuple[bool, float]:
        """The first writer by this key is the one whose command is the run's."""
        return self.writer == "recorder", self.started_unix_s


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


@attrs.frozen(kw_only=True)
class RolledUp(Event):
    """`count` readings and these events of each kind were given up, to stay under the cap."""

    kind = "rolled_up"

    count: int
    events: dict[str, int]
    cap_bytes: int
    # Up to `until_s`, a series keeps only the extremes of windows that are up to this wide.
    window_s: float = 0.0
    until_s: float = 0.0


@attrs.frozen(kw_only=True)
class Pooled(Event):
    """This stands for `count` processes that came and went, and whose records are gone."""

    kind = "pooled"

    rank: int | None
    count: int
    # The resident memory of the largest.
    peak_bytes: int | None


def read_header(path: Path, cls: type[T]) -> T:
    """Raises StormlogError for a newer format, and OSError or ValueError for a damaged file."""
    if path.stat().st_size > _LARGEST_HEADER_BYTES:
        raise ValueError(f"it is larger than the limit of {_LARGEST_HEADER_BYTES >> 20} MiB")
    try:
        raw: Any = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError("its JSON is cut short or damaged") from None
    version = raw.get("format_version") if isinstance(raw, dict) else None
    if not isinstance(version, int):
        raise ValueError("it names no format version")
    if version > FORMAT_VERSION:
        raise StormlogError(
            f"Cannot read {path}: it uses format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade to the release that recorded it, "
            f"Stormlog {raw.get('stormlog_version', 'of a later version')}."
        )
    # Any interval can be asked for, and past this one they all mean the same.
    if isinstance(interval_s := raw.get("interval_s"), int | float):
        raw["interval_s"] = min(interval_s, LONGEST_S)
    try:
        return converter.structure(raw, cls)
    except cattrs.BaseValidationError as error:
        raise ValueError("; ".join(cattrs.transform_error(error))) from None
