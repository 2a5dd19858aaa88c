"""The summary that follows a recorded job."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path

from stormlog._analysis.accept import Rule
from stormlog._base.errors import describe
from stormlog._capture.watcher import Outcome
from stormlog._cli.standby import Standby
from stormlog._plugins.discovery import Plugin
from stormlog._process.notices import notice
from stormlog._process.threads import within
from stormlog._storage.rendezvous.folder import RunFolder

_SUMMARY_TIMEOUT_S = 6.0
_ANALYZER_TIMEOUT_S = 2.0


def stand_by(folder: RunFolder, plugins: list[Plugin], accepted: list[Rule]) -> Standby | None:
    # Of the commands that share a recording, only one will have to sum it up.
    if not folder.seat and all(map(_analyzes_in_a_fork, plugins)):
        with suppress(OSError, RuntimeError):
            return Standby(lambda: _warmed_up(folder.path, plugins, accepted))
    return None


def conclude(
    folder: RunFolder,
    outcome: Outcome,
    plugins: list[Plugin],
    accepted: list[Rule],
    standby: Standby | None = None,
) -> int:
    """Say what happened, and return the job's exit code."""
    if _is_ours_to_sum_up(folder, outcome):
        summarize(folder.path, outcome, plugins, accepted, standby)
    return (outcome.ended and outcome.ended.exit_code) or 0


def summarize(
    path: Path,
    outcome: Outcome,
    plugins: list[Plugin],
    accepted: list[Rule],
    standby: Standby | None = None,
) -> None:
    """Whatever goes wrong here, the job's exit code stands."""
    code = outcome.ended and outcome.ended.exit_code
    ending = "the job is over" if code is None else f"the job exited with code {code}"
    if outcome.disk_error:
        notice(f"{ending}. What could be written is in {path}")
        return
    try:
        text = (standby and standby.result(_SUMMARY_TIMEOUT_S)) or within(
            _SUMMARY_TIMEOUT_S, lambda: _summary(path, plugins, accepted)
        )
    except Exception as error:  # noqa: BLE001
        notice(f"{ending}. No summary ({describe(error)}). Try: stormlog analyze {path}")
        return
    with suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding if sys.stderr else "utf-8", "backslashreplace"))


def _is_ours_to_sum_up(folder: RunFolder, outcome: Outcome) -> bool:
    """A job gets one summary, however many commands record it."""
    ended, seat = outcome.ended, folder.seat
    failed = bool(ended and ended.exit_code and not ended.interrupted)
    try:
        return not seat or within(_SUMMARY_TIMEOUT_S, lambda: seat.leave(failed=failed))
    except Exception:  # noqa: BLE001 - such as a file system that has stalled
        return True


def _analyzes_in_a_fork(plugin: Plugin) -> bool:
    """Someone else's analyzer may need threads that it has started, or its exit handlers."""
    is_ours = bool(plugin.entry_point and plugin.entry_point.module.startswith("stormlog."))
    return is_ours or "stormlog_analyze" not in plugin.hooks


def _warmed_up(path: Path, plugins: list[Plugin], accepted: list[Rule]) -> Callable[[], str]:
    """Most of a short job's summary is imports and generated code, which need not wait for it."""
    with suppress(Exception):
        _summary(path, list(map(copy, plugins)), accepted)
    return lambda: _summary(path, plugins, accepted)


def _summary(path: Path, plugins: list[Plugin], accepted: list[Rule]) -> str:
    # The analyzers do no linear algebra, so its threads would only take time to start.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from stormlog._analysis.report import build_report
    from stormlog._plugins.load import load
    from stormlog._reports.layout import summary_blocks
    from stormlog._reports.terminal import for_stderr

    report = build_report(load(path), plugins, _ANALYZER_TIMEOUT_S, accepted=accepted)
    return for_stderr(summary_blocks(report, path))
