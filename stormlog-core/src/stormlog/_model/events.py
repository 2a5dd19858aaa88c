"""Things that happen during a run, as the recording stores them."""

from collections.abc import Iterable
from typing import ClassVar

import attrs

from stormlog._model.records import Device, Location, Process


@attrs.frozen(kw_only=True)
class Event:
    """Subclass this as a frozen attrs class with a `kind` of its own to store anything else.

    Stormlog fills in the three fields below. `process` is None for the watcher's events.
    """

    kind: ClassVar[str]

    time_s: float = 0.0
    plugin: str | None = None
    process: Process | None = None


@attrs.frozen(kw_only=True)
class DeviceSeen(Event):
    """The job can use this device."""

    kind = "device"

    device: Device


@attrs.frozen(kw_only=True)
class AllocatorSeen(Event):
    """How a framework's allocator on `device` is set up, so that no advice repeats it."""

    kind = "allocator"

    device: str
    # As they would be written in a shell: "NAME=value NAME=key:value".
    settings: str = ""
    # The most that it may take, if that is less than the device. With `preallocated` it takes all
    # of that at once, as one pool.
    limit_bytes: int | None = None
    preallocated: bool = False
    # What it takes at once if it has no limit, and so may grow beyond that.
    first_pool_bytes: int | None = None
    # The driver pages its memory between the device and the host, so it may exceed the device.
    unified: bool = False
    # What the framework's errors call the device, if that is not its number: "GPU:0".
    aliases: tuple[str, ...] = ()
    # How to make it leave room for another framework.
    sharing_advice: str | None = None


@attrs.frozen(kw_only=True)
class TechniqueSeen(Event):
    """The job uses this way of saving memory, so that no advice repeats it."""

    kind = "technique"

    # A `Technique`. A later release may know more of them.
    name: str


@attrs.frozen(kw_only=True)
class Settings(Event):
    """How one of the job's objects is set up, so that a remedy can say what to change."""

    kind = "settings"

    # Such as "DataLoader" or "optimizer", and its class if that varies.
    of: str
    name: str | None = None
    # Numbers alone, since text might be a secret.
    values: dict[str, int] = attrs.field(factory=dict, hash=False)
    # The user's lines that make such an object.
    lines: tuple[Location, ...] = ()


@attrs.frozen(kw_only=True)
class Unmeasured(Event):
    """Why a figure is unknown."""

    kind = "unmeasured"

    what: str
    reason: str


@attrs.frozen(kw_only=True)
class Compilation(Event):
    """A framework has just compiled or traced `subject`, a function's plain name."""

    kind = "compilation"

    subject: str
    duration_s: float | None = None
    # The user's line that made the call.
    location: Location | None = None
    # "file:line" of the definition, which tells two functions of one name apart.
    defined_at: str | None = None
    # Whether the function is a library's, such as an operation that JAX compiles for each shape.
    library: bool = False
    # What differs from the last compilation: shape, dtype, static_argument, python_scalar,
    # new_function, new_session (a new function, after the job cleared the old ones on purpose)
    # or other. `detail` shows it, and `advice` is this framework's remedy.
    cause: str | None = None
    detail: str | None = None
    advice: str | None = None
    # The framework hit its limit on compilations, and runs the function uncompiled from now on.
    gave_up: bool = False
    # The compiler raised an error.
    failed: bool = False
    # The compiler's figures for one device. The outputs leave out those that reuse an argument.
    temp_bytes: int | None = None
    argument_bytes: int | None = None
    output_bytes: int | None = None
    # The few largest sizes among its outputs, by which a failed request is recognised.
    largest_outputs: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class Accumulation(Event):
    """The job made one more of something whose memory a framework keeps out of Python's sight.

    It proves nothing alone. If memory grows while these keep coming, the leak names them.
    """

    kind = "accumulation"

    what: str  # a singular noun: "Keras model"
    advice: str
    location: Location | None = None
    # One is enough to make memory grow, as with a cache.
    fills_itself: bool = False


@attrs.frozen(kw_only=True)
class Imported(Event):
    """A reader made this recording from another tool's file. `Draft` describes the fields."""

    kind = "imported"

    format: str
    figures: dict[str, int | None]
    partial: tuple[str, ...]
    notes: tuple[str, ...]
    dump: bool
    status: str | None = None


# A fault's `collector` when an inspector raised. It is still asked about other objects.
INSPECTOR = "inspector"


@attrs.frozen(kw_only=True)
class PluginFault(Event):
    """`plugin` was set aside for `reason`, or works again if `reason` is None."""

    kind = "plugin_fault"

    reason: str | None
    # The class of the collector, if the fault is one collector's.
    collector: str | None = None


@attrs.frozen(kw_only=True)
class ProcessSeen(Event):
    """A process joined the job's tree, or replaced its program."""

    kind = "process"

    pid: int
    parent_pid: int | None
    command: str
    birth: int | None = None


@attrs.frozen(kw_only=True)
class ProcessGone(Event):
    """A long-lived process has just ended. Its code shows only until its parent asks for it."""

    kind = "process_gone"

    pid: int
    returncode: int | None = None


@attrs.frozen(kw_only=True)
class Joined(Event):
    """A framework has made this process one of a group of ranks."""

    kind = "joined"

    rank: int
    world_size: int
    # All ranks waited for each other just before, so this moment sets their hosts' clocks.
    together: bool = False


@attrs.frozen(kw_only=True)
class Collective(Event):
    """This rank did something that can make a communication library take memory."""

    kind = "collective"

    what: str  # a noun phrase: "the first collective of process group 2"


@attrs.frozen(kw_only=True)
class RankEnded(Event):
    """A launcher saw its process `pid` end with `returncode`, or with None told it to stop."""

    kind = "rank_ended"

    pid: int
    # As `subprocess` gives it: -N for signal N.
    returncode: int | None = None


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen(kw_only=True)
class Advice(Event):
    """What to change in a job that uses one of `packages`, when a finding has this `cause`."""

    kind = "advice"

    packages: tuple[str, ...] = attrs.field(converter=_names)
    cause: str
    text: str
    # Allocator settings, and kinds of device such as "mps", with which it does not apply.
    unless: tuple[str, ...] = attrs.field(default=(), converter=_names)
    # It applies only if one of these is in the name of a native function that was seen to allocate.
    native_calls: tuple[str, ...] = attrs.field(default=(), converter=_names)


def _bytes_or_none(count: float | None) -> int | None:
    return None if count is None else int(count)


@attrs.frozen(kw_only=True)
class FailedRequest:
    """What a plugin knows of its own out-of-memory error. The recording fills in the rest."""

    device: str | None = attrs.field(default=None, converter=attrs.converters.optional(str))
    requested_bytes: int | None = attrs.field(default=None, converter=_bytes_or_none)
    capacity_bytes: int | None = attrs.field(default=None, converter=_bytes_or_none)
    allocated_bytes: int | None = attrs.field(default=None, converter=_bytes_or_none)
    reserved_bytes: int | None = attrs.field(default=None, converter=_bytes_or_none)
    free_bytes: int | None = attrs.field(default=None, converter=_bytes_or_none)
    # It was for page-locked memory on the host.
    pinned: bool | None = None


@attrs.frozen(kw_only=True)
class Raised:
    type: str
    message: str
    location: Location | None = None
    # The plugin that knew it for an out-of-memory error of its own, and what that plugin said.
    plugin: str | None = None
    request: FailedRequest | None = None


@attrs.frozen(kw_only=True)
class Failure(Event):
    """Nothing caught `chain[0]`. The rest of the chain are its causes."""

    kind = "failure"

    chain: tuple[Raised, ...] = attrs.field(validator=attrs.validators.min_len(1))


@attrs.frozen(kw_only=True)
class Ended(Event):
    """The job, or the recorded block, is over. `watch` cannot learn a process's exit code."""

    kind = "ended"

    exit_code: int | None = None
    signal: int | None = None
    # It was asked to stop, by a signal or a KeyboardInterrupt.
    interrupted: bool = False
    # The kernel's high-water mark for the largest process that the job waited for.
    peak_bytes: int | None = None


@attrs.frozen(kw_only=True)
class PhasePeak:
    device: str
    peak_bytes: int
    # From a high-water mark. Otherwise it is the highest sample, and the true peak may be higher.
    exact: bool


@attrs.frozen(kw_only=True)
class PhaseRuns(Event):
    """`count` runs of a phase ended since the last such event. With 0, one is still going."""

    kind = "phase"

    path: tuple[str, ...] = attrs.field(validator=attrs.validators.min_len(1))
    count: int
    duration_s: float
    peaks: tuple[PhasePeak, ...]
    # How long before `time_s` the first of them began, and the last ended.
    began_ago_s: float | None = None
    ended_ago_s: float | None = None
