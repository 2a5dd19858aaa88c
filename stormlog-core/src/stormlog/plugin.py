"""Everything that a plugin needs. Importing it loads no framework and no numpy."""

from typing import TYPE_CHECKING

from stormlog._base.errors import StormlogError
from stormlog._base.lazy import lazy_imports
from stormlog._model.events import (
    Accumulation,
    Advice,
    AllocatorSeen,
    Collective,
    Compilation,
    DeviceSeen,
    Event,
    FailedRequest,
    Joined,
    RankEnded,
    Unmeasured,
)
from stormlog._model.inspectors import Buffer, Contents, GraphNode, Inspector, Role
from stormlog._model.interfaces import Collector, Exporter, Readings, Sink
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Device, Finding, Location, Process, Series
from stormlog._model.source import is_user_file, user_location
from stormlog._plugins.hookspecs import hookimpl
from stormlog._process.stacks import current_frames
from stormlog._storage.foreign.input import Input
from stormlog._storage.foreign.reader import Reader
from stormlog._storage.read.draft import Draft
from stormlog._storage.write.atomic import write_atomically

if TYPE_CHECKING:
    from stormlog._model.estimate import Estimate, Part
    from stormlog._model.estimator import Estimator, cannot_estimate
else:
    # Each of the job's processes imports this module at its start, and needs none of these.
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = [
    "HOST",
    "Accumulation",
    "Advice",
    "AllocatorSeen",
    "Buffer",
    "Collective",
    "Collector",
    "Compilation",
    "Contents",
    "Device",
    "DeviceSeen",
    "Draft",
    "Estimate",
    "Estimator",
    "Event",
    "Exporter",
    "FailedRequest",
    "Finding",
    "GraphNode",
    "Input",
    "Inspector",
    "Joined",
    "Location",
    "Part",
    "Process",
    "RankEnded",
    "Reader",
    "Readings",
    "Recording",
    "Role",
    "Series",
    "Sink",
    "StormlogError",
    "Timeline",
    "Unmeasured",
    "cannot_estimate",
    "current_frames",
    "hookimpl",
    "is_user_file",
    "lazy_imports",
    "user_location",
    "write_atomically",
]
