"""Sample what a command's options name: a job, or else the command's own process."""

import math
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from stormlog._base.text import MIB
from stormlog._profilers.commands.capture import Capture, on_stop
from stormlog._profilers.commands.console import USAGE, CommandError, check_writable, say
from stormlog._profilers.formats.identity import IDENTITY, resolve_distributed_identity
from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.formats.upgrade import as_events

_POLL_S = 0.05


def sample(options: Namespace, save: Callable[[Capture], object]) -> int:
    """Hand what was sampled to `save`, and return the exit code of the job, if there was one."""
    try:
        given = {name: getattr(options, name) for name in IDENTITY}
        options.identity, options.sink = resolve_distributed_identity(**given), _sink(options)
    except ValueError as error:
        raise CommandError(f"{error}.", USAGE) from None
    check_writable(options.telemetry_sink_dir, folder=True)
    if options.job or options.pid:
        from stormlog._profilers.commands.jobs import sample_job

        return sample_job(options, save)
    _sample_own_process(options, save)
    return 0


def _sink(options: Namespace) -> TelemetrySinkConfig | None:
    if options.telemetry_sink_dir is None:
        return None
    return TelemetrySinkConfig(
        Path(options.telemetry_sink_dir),
        flush_every_seconds=options.telemetry_flush_seconds,
        rollover_max_bytes=options.telemetry_rollover_mb * MIB,
        retention_max_files=options.telemetry_retention_files,
        retention_max_total_bytes=options.telemetry_retention_total_mb * MIB,
    )


def _sample_own_process(options: Namespace, save: Callable[[Capture], object]) -> None:
    tool, received = options.tool, list[int]()
    settings = {"sampling_interval": options.interval, "telemetry_sink_config": options.sink}
    with on_stop(lambda number, frame: received.append(number)):
        try:
            tracker = tool.tracker(options, **settings, **options.identity)
        except (ValueError, RuntimeError) as error:
            raise CommandError(str(error), USAGE) from None
        say(
            f"This watches nothing: {tool.name} is measuring its own idle process. To watch a"
            " job, add --pid PID, or end the line with -- COMMAND.",
        )
        tracker.start_tracking()
        say(f"Sampling every {options.interval:g} s. Press Ctrl+C to stop.")
        end_s = time.monotonic() + (math.inf if options.duration is None else options.duration)
        while not received and (left_s := end_s - time.monotonic()) > 0:
            time.sleep(min(left_s, _POLL_S))
        tool.stop(tracker, options)
        capture = Capture(
            session=tracker.get_session_summary(),
            events=as_events(tracker._telemetry_records()),
            history=tracker._history,
            facts=tracker._facts(),
            interrupted=bool(received),
        )
        save(capture)
