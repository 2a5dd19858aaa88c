"""Publish the figures from the watcher, on a thread that nothing else waits for."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._base.errors import describe
from stormlog._base.version import __version__
from stormlog._process.host.listing import exists, parent_of
from stormlog._process.notices import notice
from stormlog._process.threads import Flag, spawn
from stormlog._sampling.prometheus.destinations import Outputs
from stormlog._sampling.prometheus.families import HELP, Table, fill
from stormlog._sampling.prometheus.latest import Latest, posted
from stormlog._sampling.sampler import Sampler

_EVERY_S = 1.0
_STOP_TIMEOUT_S = 2.0
_OUTLASTING = ("_peak_bytes", "_total", "_info", "_timestamp_seconds")


class Publisher:
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.folder: str | None = None
        with suppress(OSError):
            self.folder = tempfile.mkdtemp(prefix="stormlog-metrics-")
        self._table = Table("", None)
        self._parents: dict[int, int] = {}
        self._exit_code: int | None = None
        self._stopping, self._textfile_fails = Flag(), False
        self._threads: list[Flag] = []

    def start(self, sampler: Sampler) -> None:
        self._sampler, self._latest = sampler, Latest(sampler)
        sampler.observers.append(self._latest)
        self._spawn(self._gather_until_stopped)

    def _spawn(self, work: Callable[[], None]) -> None:
        def failed(error: BaseException) -> None:
            notice(f"stopped publishing Prometheus metrics ({describe(error)}). The job goes on.")

        try:
            self._threads.append(spawn(work, failed))
        except RuntimeError as error:
            failed(error)

    def stop(self, exit_code: int | None) -> None:
        self._exit_code = exit_code
        self._stopping.set()
        for ended in self._threads:
            ended.wait(_STOP_TIMEOUT_S)
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _gather_until_stopped(self) -> None:
        # Imported now that the job has started. The server's threads inherit this one's blocked
        # signals, so that the main thread still gets them all.
        import prometheus_client

        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        self._gather()
        if address := self._outputs.address:
            host, port = address
            try:
                server, _ = prometheus_client.start_http_server(port, host, registry)
                # A scraper that hangs up is no reason to write on the job's terminal.
                server.handle_error = lambda *request: None  # type: ignore[method-assign]
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or error
                notice(f"cannot serve metrics on {host}:{port} ({reason}). The job goes on.")
        gathered = Flag()
        if path := self._outputs.textfile:
            # A stalled file must not freeze the endpoint's figures.
            self._spawn(lambda: self._write_until(gathered, path, registry))
        try:
            while not self._stopping.wait(_EVERY_S):
                self._gather()
            self._gather()
        finally:
            gathered.set()

    def _gather(self) -> None:
        sampler, is_over = self._sampler, self._stopping.is_set
        manifest = sampler.writer.manifest
        table = Table(sampler.writer.folder.parent.name, manifest.rank)
        figures = {}
        with suppress(OSError):
            figures = posted(Path(self.folder)) if self.folder else {}
        if not is_over:
            pids = sampler.tree.pids if sampler.tree else []
            self._parents = {pid: up for pid in pids if (up := parent_of(pid)) is not None}
            for pid in figures.keys() - self._parents.keys():
                if self.folder and not exists(pid):
                    Path(self.folder, str(pid)).unlink(missing_ok=True)
        # When the recording has stopped, so has the sampling.
        if not sampler.disk_error:
            fill(table, self._latest.figures(), figures, self._parents)
        table.put("stormlog_job_info", 1, command=manifest.command, version=__version__)
        table.put("stormlog_updated_timestamp_seconds", time.time())
        if is_over:
            table.values = {n: v for n, v in table.values.items() if n.endswith(_OUTLASTING)}
        table.put("stormlog_job_running", not is_over)
        if self._exit_code is not None:
            table.put("stormlog_job_exit_code", self._exit_code)
        self._table = table

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import Metric

        for name, values in self._table.values.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(name.removesuffix("_total"), HELP[name], kind)
            for labels, value in values.items():
                metric.add_sample(name, {label: text for label, text in labels if text}, value)
            yield metric

    def _write_until(self, gathered: Flag, wanted: Path, registry: Any) -> None:
        is_folder = wanted.is_dir()
        path = wanted / f"stormlog-{self._sampler.writer.folder.name}.prom" if is_folder else wanted
        self._write(path, registry)
        while not gathered.wait(_EVERY_S):
            self._write(path, registry)
        if is_folder:
            with suppress(OSError):
                os.unlink(path)
        else:
            self._write(path, registry)

    def _write(self, path: Path, registry: Any) -> None:
        from prometheus_client import write_to_textfile

        try:
            write_to_textfile(str(path), registry)
        except OSError as error:
            if not self._textfile_fails:
                self._textfile_fails = True
                notice(f"cannot write {path} ({error.strerror}). The job goes on.")
