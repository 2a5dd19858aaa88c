"""A leak assertion for any suite, and the means to test a plugin without a job or a GPU."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import attrs

from stormlog._integrations.pytest.leaks import assert_no_leak
from stormlog._model import series_names
from stormlog._model.events import DeviceSeen, Ended, Event
from stormlog._model.format import Closed, Manifest
from stormlog._model.interfaces import Collector, Readings
from stormlog._model.recording import Recording
from stormlog._model.records import Device, Series
from stormlog._plugins import discovery
from stormlog._plugins.hookspecs import hookimpl
from stormlog._storage.read.reader import read_folder
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.write.writer import Writer

__all__ = ["FakeDevice", "RecordingBuilder", "assert_no_leak", "registered"]

_FLUSH_EVERY = 1000


@contextmanager
def registered(plugin: object, name: str = "under-test") -> Iterator[None]:
    """Treat a module or object with hooks as an installed plugin, in this process only."""
    while name in discovery.extra_plugins:
        name += "+"
    discovery.extra_plugins[name] = plugin
    try:
        yield
    finally:
        del discovery.extra_plugins[name]


class RecordingBuilder:
    """Write a real recording of a made-up job, on a clock that you set.

    Each `pid` is a process, and the first is the parent of the others.
    """

    def __init__(self, path: str | os.PathLike[str], *, command: str = "train.py") -> None:
        self._folder = claim(path, command)
        self._first = Manifest(
            run_id=self._folder.run_id,
            writer="block",
            host="test",
            pid=1,
            command=command,
            interval_s=0.1,
            started_unix_s=time.time(),
            started_monotonic_s=0.0,
        )
        self._writers = {1: Writer(self._folder.path, self._first)}
        self._ends_s = {1: 0.0}

    def _writer(self, pid: int, time_s: float) -> Writer:
        if pid not in self._writers:
            manifest = attrs.evolve(self._first, writer="recorder", pid=pid, parent_pid=1)
            self._writers[pid] = Writer(self._folder.path, manifest)
        self._ends_s[pid] = max(self._ends_s.get(pid, 0.0), time_s)
        return self._writers[pid]

    def samples(
        self,
        series: Series,
        values: Iterable[float | None],
        *,
        start_s: float = 0.0,
        interval_s: float = 0.1,
        pid: int = 1,
    ) -> "RecordingBuilder":
        for index, value in enumerate(values):
            time_s = start_s + index * interval_s
            writer = self._writer(pid, time_s)
            writer.add_samples(time_s, "testing", {series: value}, repeat=True)
            if index % _FLUSH_EVERY == 0:
                writer.flush(time_s)
        return self

    def event(self, event: Event, *, pid: int = 1) -> "RecordingBuilder":
        """Add an event at its own `time_s`."""
        writer = self._writer(pid, event.time_s)
        writer.add_event(event.time_s, "testing", event)
        writer.flush(event.time_s)
        return self

    def finish(self, *, exit_code: int = 0, signal: int | None = None) -> Recording:
        """End the job after its last record, and load what was written."""
        ended = Ended(exit_code=128 + signal if signal else exit_code, signal=signal)
        self._ends_s[1] = max(self._ends_s.values())
        self._writers[1].add_event(self._ends_s[1], None, ended)
        for pid, writer in self._writers.items():
            writer.add_event(self._ends_s[pid], None, Closed())
            writer.flush(self._ends_s[pid])
        return read_folder(self._folder.path)


class FakeDevice:
    """A plugin with one accelerator, whose memory you move by hand. Use it with `registered`."""

    def __init__(self, name: str = "fake:0", *, capacity_bytes: int = 16 * 2**30) -> None:
        self.device = Device(name=name, capacity_bytes=capacity_bytes, model="fake")
        self.allocated_bytes = 0
        self.peak_bytes = 0

    def allocate(self, size_bytes: int) -> None:
        self.allocated_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def free(self, size_bytes: int) -> None:
        self.allocated_bytes -= size_bytes

    @hookimpl
    def stormlog_collectors(self) -> list[Collector]:
        return [_FakeCollector(self)]


class _FakeCollector(Collector):
    inline = True

    def __init__(self, fake: FakeDevice) -> None:
        self._fake = fake

    def sample(self) -> Readings:
        fake = self._fake
        self.sink.declare(DeviceSeen(device=fake.device))
        return {
            Series(series_names.ALLOCATED, fake.device.name): fake.allocated_bytes,
            Series(series_names.ALLOCATED_PEAK, fake.device.name, kind="peak"): fake.peak_bytes,
        }
