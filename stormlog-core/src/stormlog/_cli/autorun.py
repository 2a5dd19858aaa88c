"""`stormlog run` for a Python that was started with STORMLOG_RECORD set."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from stormlog._analysis.accept import rules
from stormlog._base.errors import StormlogError
from stormlog._capture.claiming import claim_in_time
from stormlog._capture.watcher import WatchOptions, run_job
from stormlog._cli.run import name_of
from stormlog._cli.summary import conclude
from stormlog._plugins.discovery import discover
from stormlog._process.notices import notice
from stormlog._sampling.prometheus.destinations import ENDPOINT_VARIABLE, TEXTFILE_VARIABLE, outputs
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S
from stormlog._storage.rendezvous.folder import DEFAULT_ROOT
from stormlog._storage.rendezvous.launch import find_launch
from stormlog._storage.retention.cap import cap_bytes


def prepare(command: list[str], root: str | None) -> Callable[[], None]:
    """Do all that can fail, and return what runs the job and exits as it did."""
    try:
        wanted = outputs(os.environ.get(ENDPOINT_VARIABLE), os.environ.get(TEXTFILE_VARIABLE))
    except StormlogError as error:
        wanted = None
        notice(f"no metrics. {error}")
    options = WatchOptions(cap_bytes(), wanted, dies_with_us=True)
    plugins, accepted = discover(), rules(())
    folder = claim_in_time(None, name_of(command), find_launch(command), root or DEFAULT_ROOT)

    def run() -> None:
        outcome = run_job(command, folder, DEFAULT_INTERVAL_S, plugins, (), options)
        code = conclude(folder, outcome, plugins, accepted)
        if outcome.ended and (number := outcome.ended.signal):
            _die_of(number)
        # Not sys.exit: under PYTHONINSPECT that would bring up a second prompt.
        os._exit(code)

    return run


def _die_of(number: int) -> None:
    """Whoever started this process takes it for the job, and may ask which signal ended it."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
