"""Look at a recording again and again, and less often where that costs more."""

import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event

import attrs

from stormlog._analysis.live.gauges import (
    SERIES,
    DeviceGauge,
    ProcessGauge,
    device_gauges,
    process_gauges,
)
from stormlog._analysis.live.tail import Tail
from stormlog._analysis.report import Report
from stormlog._analysis.status import ending_of
from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._storage.liveness import SILENCE_TO_STOP_FOLLOWING_S, is_recent, is_writing

# Of one core. They leave room under 3% for a screen that waits for keys.
_FIGURES_SHARE = 0.013
_ANALYSIS_SHARE = 0.008
# The screen is drawn on another thread, within this time, and that is part of the cost.
_DRAWING_S = 0.25
# About so much of the first analysis goes on imports, which the next will not repeat.
_IMPORTS_S = 0.3


@attrs.frozen(kw_only=True)
class View:
    path: Path
    # Its duration and steps are the latest. The rest is as of `analysed_s` into the run.
    report: Report
    analysed_s: float
    devices: list[DeviceGauge]
    processes: list[ProcessGauge]
    is_live: bool


def view_of(recording: Recording, report: Report) -> View:
    is_live = _may_grow(recording)
    processes = process_gauges(recording)
    steps = max((gauge.steps or 0 for gauge in processes), default=0) or report.steps
    return View(
        path=recording.path,
        report=attrs.evolve(
            report,
            status="running" if is_live else report.status,
            command=recording.command,
            duration_s=recording.duration_s,
            steps=steps,
        ),
        analysed_s=report.duration_s,
        devices=device_gauges(recording, report.devices),
        processes=processes,
        is_live=is_live,
    )


def _may_grow(recording: Recording) -> bool:
    if recording.events(Imported):
        return False
    status = ending_of(recording).status
    if status != "incomplete":
        return status == "running"
    if not recording._sources:  # its job may be starting, or it has been removed
        with suppress(OSError):
            return is_recent(recording.path.stat().st_mtime, SILENCE_TO_STOP_FOLLOWING_S)
    return any(is_writing(recording, s, SILENCE_TO_STOP_FOLLOWING_S) for s in recording._sources)


class Follower:
    """Analyses the recording at once, so that bad input is found before there is a screen."""

    def __init__(
        self,
        paths: Sequence[Path],
        load: Callable[[], Recording],
        analyze: Callable[[Recording], Report],
    ) -> None:
        self._load, self._analyze = load, analyze
        # Before the loading, so that no sample falls between the two.
        self._tail = Tail(list(filter(os.path.isdir, paths)), SERIES)
        self._stopping = Event()
        self._due_s = self._early_s = 0.0
        recording = self._analyse(free_s=_IMPORTS_S)
        self.first = view_of(recording, self._report)
        if self.first.is_live:
            self._tail.remember(recording)

    def _analyse(self, free_s: float = 0.0) -> Recording:
        started_s = time.process_time()
        recording = self._load()
        self._report = self._analyze(recording)
        # News brings one analysis forward, and the next waits that much longer.
        self._early_s = max(self._due_s, time.monotonic())
        self._due_s = self._early_s + (time.process_time() - started_s - free_s) / _ANALYSIS_SHARE
        return recording

    def stop(self) -> None:
        self._stopping.set()

    def views(self, refresh_s: float) -> Iterator[View]:
        """Those after the first, until the job has ended."""
        tail = self._tail
        # The median is moved neither by the first reading, which has all events, nor by keys.
        costs_s = deque([0.0], maxlen=5)
        is_live, wait_s = self.first.is_live, refresh_s
        old_news = None
        while is_live and not self._stopping.wait(wait_s):
            has_news = old_news is not None and tail.news > old_news
            if time.monotonic() >= (self._early_s if has_news else self._due_s):
                self._analyse()
                old_news = None
            started_s = time.process_time()
            view = view_of(tail.read(), self._report)
            old_news = tail.news if old_news is None else min(old_news, tail.news)
            if not view.is_live:
                recording = self._analyse()
                view = view_of(recording, self._report)
            yield view
            if is_live := view.is_live:
                self._stopping.wait(_DRAWING_S)
                costs_s.append(time.process_time() - started_s)
                wait_s = max(refresh_s, statistics.median_low(costs_s) / _FIGURES_SHARE)
                wait_s -= _DRAWING_S
