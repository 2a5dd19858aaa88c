"""Everything that a plugin needs. Importing it loads no framework and no numpy."""

from stormlog._events import Accumulation, Compilation, DeviceSeen, Event, Unmeasured
from stormlog._hookspecs import hookimpl
from stormlog._inspectors import Buffer, Contents, GraphNode, Inspector, Role
from stormlog._interfaces import Collector, Exporter, Reader, Readings, Sink
from stormlog._records import HOST, Device, Finding, Location, Process, Series
from stormlog._source import is_user_file, user_location
from stormlog._storage.draft import Draft
from stormlog._storage.input import Input
from stormlog._storage.recording import Recording, Timeline

__all__ = [
    "HOST",
    "Accumulation",
    "Buffer",
    "Collector",
    "Compilation",
    "Contents",
    "Device",
    "DeviceSeen",
    "Draft",
    "Event",
    "Exporter",
    "Finding",
    "GraphNode",
    "Input",
    "Inspector",
    "Location",
    "Process",
    "Reader",
    "Readings",
    "Recording",
    "Role",
    "Series",
    "Sink",
    "Timeline",
    "Unmeasured",
    "hookimpl",
    "is_user_file",
    "user_location",
]
