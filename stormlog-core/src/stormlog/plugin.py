"""Everything that a plugin needs. Importing it loads no framework and no numpy."""

from typing import TYPE_CHECKING

from stormlog._base.lazy import is_installed, lazy_imports, loaded
from stormlog._model import series_names

if TYPE_CHECKING:
    from stormlog._base.errors import StormlogError
    from stormlog._base.protobuf import ProtobufMessage
    from stormlog._base.text import printable
    from stormlog._base.text import size as format_size
    from stormlog._frozen.frozen import in_frozen_copy
    from stormlog._model.estimate import Estimate, Part
    from stormlog._model.estimator import Estimator, cannot_estimate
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
        Settings,
        TechniqueSeen,
        Unmeasured,
    )
    from stormlog._model.history.moments import moments_in
    from stormlog._model.inspectors import (
        Buffer,
        Column,
        Contents,
        GraphNode,
        Inspector,
        Outline,
        Role,
        Technique,
    )
    from stormlog._model.interfaces import Collector, Exporter, Readings, Sink
    from stormlog._model.origins.stacks import made_by, made_here
    from stormlog._model.peak import Moment, Peak, PeakPart, Remedy
    from stormlog._model.recording import Recording, Timeline
    from stormlog._model.records import HOST, Device, Finding, Library, Location, Process, Series
    from stormlog._model.redaction.text import code as redact_code
    from stormlog._model.redaction.text import without_keys as redact_keys
    from stormlog._model.remedies import Change, Situation, keeping
    from stormlog._model.scratch import Scratch
    from stormlog._model.source import calls_to, is_user_file, locate, user_location
    from stormlog._plugins.hookspecs import hookimpl
    from stormlog._plugins.kit.calls import Arguments, CallHistory, Definition
    from stormlog._plugins.kit.collector import ClassCheck, FrameworkCollector, PrivateClass
    from stormlog._plugins.kit.cuda_uuid import cuda_uuid
    from stormlog._plugins.kit.patching import patched, patched_for_thread
    from stormlog._plugins.kit.resets import read_before_reset
    from stormlog._plugins.kit.scratch import ScratchLog
    from stormlog._plugins.remedies import with_remedies
    from stormlog._process.budget import Budget
    from stormlog._process.stacks import callers, calls_of, current_frames
    from stormlog._process.threads import Flag, spawn, within
    from stormlog._storage.foreign.input import Input
    from stormlog._storage.foreign.reader import Reader
    from stormlog._storage.read.draft import Draft
    from stormlog._storage.write.atomic import write_atomically
else:
    # Each of the job's processes imports this module at its start, and needs only some of these.
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = [
    "HOST",
    "Accumulation",
    "Advice",
    "AllocatorSeen",
    "Arguments",
    "Budget",
    "Buffer",
    "CallHistory",
    "Change",
    "ClassCheck",
    "Collective",
    "Collector",
    "Column",
    "Compilation",
    "Contents",
    "Definition",
    "Device",
    "DeviceSeen",
    "Draft",
    "Estimate",
    "Estimator",
    "Event",
    "Exporter",
    "FailedRequest",
    "Finding",
    "Flag",
    "FrameworkCollector",
    "GraphNode",
    "Input",
    "Inspector",
    "Joined",
    "Library",
    "Location",
    "Moment",
    "Outline",
    "Part",
    "Peak",
    "PeakPart",
    "PrivateClass",
    "Process",
    "ProtobufMessage",
    "RankEnded",
    "Reader",
    "Readings",
    "Recording",
    "Remedy",
    "Role",
    "Scratch",
    "ScratchLog",
    "Series",
    "Settings",
    "Sink",
    "Situation",
    "StormlogError",
    "Technique",
    "TechniqueSeen",
    "Timeline",
    "Unmeasured",
    "callers",
    "calls_of",
    "calls_to",
    "cannot_estimate",
    "cuda_uuid",
    "current_frames",
    "format_size",
    "hookimpl",
    "in_frozen_copy",
    "is_installed",
    "is_user_file",
    "keeping",
    "lazy_imports",
    "loaded",
    "locate",
    "made_by",
    "made_here",
    "moments_in",
    "patched",
    "patched_for_thread",
    "printable",
    "read_before_reset",
    "redact_code",
    "redact_keys",
    "series_names",
    "spawn",
    "user_location",
    "with_remedies",
    "within",
    "write_atomically",
]
