"""The recorder: the sampling engine inside one of the job's Python processes."""

import atexit
import os
import sys
from _thread import get_ident
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial

from stormlog._capture.advice import StoredAdvice
from stormlog._capture.errors import Errors, chain_of
from stormlog._capture.escalation.escalator import Escalator, inspectors_of
from stormlog._capture.flight import FlightRecorder
from stormlog._capture.retries import RetryWarning
from stormlog._capture.steps import Steps
from stormlog._capture.trace.tracer import Tracer
from stormlog._census.parts import Origins
from stormlog._model import series_names
from stormlog._model.events import Advice, Failure
from stormlog._model.interfaces import Readings
from stormlog._model.records import Series
from stormlog._plugins.discovery import ESCALATION, TRACE, disabled_names, discover
from stormlog._process.fork_warning import excuse_own_threads
from stormlog._process.notices import recording_stopped
from stormlog._sampling.host_figures import answer_for_devices
from stormlog._sampling.levels import levels_in
from stormlog._sampling.passes import Passes
from stormlog._sampling.phases import Phases
from stormlog._sampling.sampler import Sampler
from stormlog._sampling.shared_disks import interval_in
from stormlog._sampling.slot import Tree
from stormlog._storage.rendezvous.folder import RunFolder
from stormlog._storage.retention.cap import Cap, Capped
from stormlog._storage.write.identity import new_writer

_STEPS = Series(series_names.STEPS, unit="count", kind="counter")
_MODULES = Series(series_names.MODULES, unit="count")
_PASS_AGE = Series(series_names.PASS_AGE, unit="seconds")
# A shorter pass cannot be taken for a trend, and is not worth its rows.
_SLOW_PASS_S = 0.5
_STOP_TIMEOUT_S = 1.0
# A shorter interval finds growth no sooner.
_JUDGE_EVERY_S = 0.045

# More than one when `record()` is used under `stormlog run`.
active: list["Recorder"] = []


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        *,
        interval_s: float,
        cap: Cap | int,
        disable: Collection[str] = (),
        tree: Tree | None = None,
        is_watched: bool = False,
        known_plugins: Mapping[str, str] | None = None,
        is_attached: bool = False,
        origins: Callable[[], Origins] | None = None,
    ) -> None:
        """With a `tree` there is no watcher, and the recorder does that work too.

        `is_attached` is for a job that did not ask for us, and will go on after we have left. It
        has no trace, and `origins` takes the place of that.
        """
        self._is_attached = is_attached
        interval_s = interval_in(folder.path, interval_s)
        self._folder, self._interval_s = folder, interval_s
        writer = new_writer(folder, "block" if tree else "recorder", interval_s)
        self.writer = Capped(writer, cap)
        self.sampler = Sampler(
            self.writer,
            tree=tree,
            on_step=lambda source: self.steps.count(source),
            on_disk_error=self._disk_failed,
            # A launcher may have taken the job to a host that has no watcher.
            is_watched=is_watched and self.writer.cap == cap,
        )
        plugins = discover(disable, known_plugins)
        self._errors = Errors(plugins, self.sampler.emit)
        self._flight = FlightRecorder(self.sampler, self._errors, lambda: self._escalator)
        self.sampler.on_error_class = self._flight.watch
        self.sampler.steps_before = lambda ago_s: self.steps.before(ago_s)
        self._reset()
        self._inspectors = None if ESCALATION in disabled_names(disable) else inspectors_of(plugins)
        self.tracer = Tracer(self.sampler, lambda: self._escalator, lambda: self.steps.finished)
        self._origins = origins or self.tracer.origins
        self._escalator = self._new_escalator(forked=False)
        # A trace would have missed nearly all, and its wrappers cannot be taken off again.
        if tracing := not is_attached and TRACE not in disabled_names(disable):
            self.sampler.add(TRACE, self.tracer)
        for plugin in plugins:
            if advice := plugin.gather("stormlog_advice", Advice):
                self.sampler.add(plugin.name, StoredAdvice(advice))
        places = ("job", "watcher") if tree else ("job",)
        self.sampler.add_collectors(plugins, places, tracing=tracing)
        self.sampler.observers.append(self._observe)
        if tree:
            answer_for_devices(self.sampler, folder.path)
        self.sampler.chores += [lambda: self.phases.flush(), self._notice_uncaught, self._serve]

    def _disk_failed(self, error: OSError) -> None:
        if not self._is_attached:
            recording_stopped(error, self._folder.run_id)

    def _reset(self) -> None:
        self._flight.reset()
        self._retries = RetryWarning(self._folder.path)
        self.steps = Steps()
        self._judge_at_s = 0.0
        self._passes, self._is_in_slow_pass = Passes(self.sampler.pass_functions), False
        self._last_error_id = id(getattr(sys, "last_value", None))
        self.phases = Phases(partial(self.sampler.read_now, True), self.sampler.emit)

    def _new_escalator(self, *, forked: bool) -> Escalator | None:
        if self._inspectors is None:
            return None
        return Escalator(
            self.sampler,
            self._inspectors,
            self._folder.path,
            self._origins,
            forked=forked,
            is_attached=self._is_attached,
        )

    def _serve(self) -> None:
        if self._escalator:
            self._escalator.serve()

    def start(self) -> None:
        self.sampler.start()
        active.append(self)

    def stop(self) -> None:
        with suppress(ValueError):
            active.remove(self)
        self._flight.close()
        self.phases.close()
        self.sampler.stop()
        if self._escalator:
            self._escalator.wait(_STOP_TIMEOUT_S)

    def _restart_in_child(self) -> None:
        if self._is_attached:
            # Nothing there would end the recording. Our hooks do nothing from now on.
            active.remove(self)
            self.sampler.stopping.set()
            self._flight.close()
        elif self.sampler.disk_error is None:
            self._reset()
            self.tracer.main_thread = get_ident()
            self._escalator = self._new_escalator(forked=True)
            writer = new_writer(self._folder, "recorder", self._interval_s)
            self.writer = Capped(writer, self.writer.cap)
            self.sampler.restart_in_child(self.writer)

    def _observe(self, time_s: float, readings: Readings) -> Readings:
        self.phases.observe_now()
        self._flight.observe()
        steps, modules = self.steps.finished, len(sys.modules)
        derived: dict[Series, float | None] = {_STEPS: steps or None, _MODULES: modules}
        if time_s >= self._judge_at_s:
            self._judge_at_s = time_s + _JUDGE_EVERY_S
            self._retries.observe(readings, steps)
            levels = levels_in(readings, series_names.ANONYMOUS)
            age_s = self._passes.age_s(time_s, sum(levels.values()), steps)
            if self._is_in_slow_pass or age_s >= _SLOW_PASS_S:
                self._is_in_slow_pass = age_s >= _SLOW_PASS_S
                derived[_PASS_AGE] = round(age_s, 3)
            if self._escalator and not self.sampler.stopping.is_set:
                readings = {**readings, _PASS_AGE: age_s}
                self._escalator.observe(time_s, readings, steps=steps, modules=modules)
        return derived

    def _notice_uncaught(self) -> None:
        # Python leaves an uncaught exception here. Reading it spares us from replacing
        # sys.excepthook, which jobs inspect and override.
        if isinstance(error := getattr(sys, "last_value", None), BaseException):
            self.record_failure(error)

    def record_failure(self, error: BaseException) -> None:
        # A notebook leaves a cell's error there, and it ends the cell's block too.
        if error is getattr(sys, "last_value", None):
            if id(error) == self._last_error_id:
                return
            self._last_error_id = id(error)
        self.sampler.emit(Failure(chain=tuple(map(self._errors.described, chain_of(error)))))
        # What follows may take longer than the job's exit waits.
        self.sampler.write_now()
        self.sampler.tell(lambda collector: collector.failed(error))
        self._flight.uncaught(error)


def _stop_all() -> None:
    # A thread still inside a framework's C++ when the interpreter ends would abort the process.
    for recorder in list(active):
        with suppress(Exception):
            recorder.stop()


def _restart_all() -> None:
    for recorder in list(active):
        with suppress(Exception):
            recorder._restart_in_child()


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
excuse_own_threads()
