"""The things that are measured, and what is concluded about them."""

import ntpath
import re
from typing import Any, Literal, get_args

import attrs

from stormlog._base.display import Displayed

HOST = "host"

# The models of DGX Spark, Jetson and Apple. Most ways to ask about a GPU tell only its name.
_INTEGRATED = re.compile(r"\b(?:GB10|Orin|Thor|Xavier|Tegra|Apple|Metal|METAL)\b")

Severity = Literal["info", "low", "medium", "high", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@attrs.frozen(cache_hash=True)
class Series:
    """A quantity that a collector samples. `series_names` has the names that analyzers use.

    With `scope="process"` it describes process `pid`, by default the one that samples it. With
    `scope="device"` it describes the device as a whole, or a `pid` that is no part of the job. A
    `peak` is a high-water mark that the system keeps, so it includes what happened between samples.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    device: str = attrs.field(default=HOST, validator=attrs.validators.instance_of(str))
    scope: Literal["process", "device"] = attrs.field(
        default="process", kw_only=True, validator=attrs.validators.in_(("process", "device"))
    )
    pid: int | None = attrs.field(default=None, kw_only=True)
    unit: str = attrs.field(default="bytes", kw_only=True)
    kind: Literal["gauge", "peak", "counter"] = attrs.field(
        default="gauge", kw_only=True, validator=attrs.validators.in_(("gauge", "peak", "counter"))
    )


@attrs.frozen(kw_only=True)
class Device:
    """A place where memory lives. Two plugins' devices with one `uuid` are the same hardware."""

    name: str
    capacity_bytes: int | None = None
    model: str | None = None
    uuid: str | None = None
    # It has no memory of its own, and takes from the host's RAM.
    integrated: bool = attrs.Factory(
        lambda self: bool(_INTEGRATED.search(self.model or "")), takes_self=True
    )


@attrs.frozen(kw_only=True)
class Location:
    """A line of the user's code. Its text is kept, since analysis may run on another machine."""

    file: str
    line: int
    function: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        # The path may be from Windows, and ntpath knows both separators.
        return f"{ntpath.basename(self.file)}:{self.line}"


@attrs.frozen(kw_only=True)
class Library:
    """An installed package, and its line that asked for the memory or keeps it."""

    name: str
    version: str | None = None
    # For native code, the shared library, which has no line.
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


@attrs.frozen(kw_only=True, cache_hash=True)
class Process:
    """One process of the job. Each rank's own process is `main`, and its workers are `child`."""

    pid: int
    role: Literal["main", "child"] = "main"
    rank: int | None = None
    host: str = ""
    command: str = ""
    # How often its rank had been started before, and how many of the job's processes had its pid.
    restart: int = 0
    reuse: int = 0

    def __str__(self) -> str:
        if not self.pid:
            return "the job" if self.rank is None else f"rank {self.rank}"
        label = f"{'worker' if self.role == 'child' else 'process'} {self.pid}"
        restart = f", restart {self.restart}" if self.restart else ""
        return label if self.rank is None else f"{label} (rank {self.rank}{restart})"


@attrs.frozen(kw_only=True)
class Finding(Displayed):
    """Something that an analyzer concluded, with the figures behind it."""

    kind: str
    severity: Severity = attrs.field(validator=attrs.validators.in_(SEVERITIES))
    title: str
    advice: str | None = None
    why: str | None = None
    cause: str | None = None
    subject: str | None = None
    holder: str | None = None
    location: Location | None = None
    library: Library | None = None
    process: Process | None = None
    device: str | None = None
    bytes: int | None = None
    evidence: dict[str, Any] = attrs.field(factory=dict)
    # The user knows of it, so it has become `info` and fails nothing.
    accepted: bool = False

    # IPython prefers a class's own `__repr__` to what it inherits.
    _repr_pretty_ = Displayed._repr_pretty_
