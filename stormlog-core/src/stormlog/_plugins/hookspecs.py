"""The hooks that a plugin may implement. They grow only by gaining arguments."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from stormlog._model.estimator import Estimator
    from stormlog._model.events import Advice, FailedRequest
    from stormlog._model.inspectors import Inspector
    from stormlog._model.interfaces import Collector, Exporter
    from stormlog._model.recording import Recording
    from stormlog._model.records import Device, Finding
    from stormlog._model.remedies import Change, Situation
    from stormlog._storage.foreign.reader import Reader

hookspec = pluggy.HookspecMarker("stormlog")
hookimpl = pluggy.HookimplMarker("stormlog")


@hookspec
def stormlog_idle_reason() -> str | None:
    """Say why the plugin has nothing to do on this machine, or return None if it is ready.

    Only `plugins` and `doctor` ask. Import no framework.
    """


@hookspec
def stormlog_devices() -> Iterable[Device]:
    """List the devices. Only `doctor` asks, in a child process, so it may start a framework."""


@hookspec
def stormlog_limitations() -> Iterable[str]:
    """Say what cannot be measured here and why, a sentence each. Runs after `stormlog_devices`."""


@hookspec
def stormlog_check_device(device: Device) -> None:
    """Run a small operation on one of this plugin's devices, and let its error propagate.

    Only `doctor --check` asks, in a child process.
    """


@hookspec
def stormlog_collectors() -> Iterable[Collector]:
    """Return new collectors. Runs in the watcher and in each of the job's processes."""


@hookspec
def stormlog_inspectors() -> Iterable[Inspector]:
    """Return new inspectors. Runs in each of the job's processes, before its first line."""


@hookspec
def stormlog_out_of_memory(error: BaseException) -> FailedRequest | None:
    """Describe an out-of-memory error of this plugin's framework. Return None for any other error.

    Runs in the job, on any thread and when memory is short. Be quick, and do not keep the error.
    """


@hookspec
def stormlog_advice() -> Iterable[Advice]:
    """Return this framework's remedies. They are stored once the job imports the framework."""


@hookspec
def stormlog_analyze(recording: Recording) -> Iterable[Finding]:
    """Return what this recording shows, which may be nothing.

    Runs outside the job, possibly on a machine with no framework and no GPU.
    """


@hookspec
def stormlog_remedies(situation: Situation) -> Iterable[Change]:
    """Return the changes that would lower this peak, each only on its evidence.

    Runs outside the job, possibly on a machine with no framework, and after an estimate.
    """


@hookspec
def stormlog_estimators() -> Iterable[Estimator]:
    """Return the frameworks that this plugin adds to `stormlog fit`. Import none of them yet."""


@hookspec
def stormlog_exporters() -> Iterable[Exporter]:
    """Return the formats that this plugin writes."""


@hookspec
def stormlog_readers() -> Iterable[Reader]:
    """Return the kinds of file that this plugin reads, possibly on a machine with no framework."""
