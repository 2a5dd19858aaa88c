"""A collector's place in a sampler: its health, and the sink that it talks to."""

from collections.abc import Callable, Collection, Hashable
from types import ModuleType
from typing import Any, Protocol

from stormlog._model.error_text import harmless_description
from stormlog._model.events import Event, PluginFault, ProcessSeen
from stormlog._model.interfaces import Collector
from stormlog._process import import_hooks
from stormlog._process.originals import os
from stormlog._process.signal_handlers import is_from_signal_handler
from stormlog._process.threads import Flag

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0
_MOST_CALLBACK_ERRORS = 10


def retry_delay_s(earlier_failures: int) -> float:
    return min(_FIRST_RETRY_S * 2.0 ** min(earlier_failures, 10), _LONGEST_RETRY_S)


class Tree(Protocol):
    pids: list[int]

    def update(self) -> list[ProcessSeen]: ...


class _Sampler(Protocol):
    tree: Tree | None
    stopping: Flag
    on_step: Callable[[Hashable], None]
    on_error_class: Callable[[type[BaseException], str], None]

    def now_s(self) -> float: ...

    def emit(self, event: Event, plugin: str | None = None) -> None: ...


class Slot:
    def __init__(self, sampler: _Sampler, plugin: str, collector: Collector) -> None:
        self._sampler, self.plugin, self.collector = sampler, plugin, collector
        # Many collectors only listen for events.
        self.samples = getattr(collector.sample, "__func__", None) is not Collector.sample
        self.started = False
        self.hung = False
        self.failures = 0
        self.due_s = 0.0
        self.declared: set[Event] = set()
        self._callback_errors = 0
        self._awaited: list[tuple[str, Callable[..., None]]] = []
        collector.sink = self

    def fail(self, reason: str) -> None:
        self.due_s = self._sampler.now_s() + retry_delay_s(self.failures)
        if not self.failures:
            self.report_health(reason)
        self.failures += 1

    def report_health(self, reason: str | None) -> None:
        self.emit(PluginFault(reason=reason, collector=type(self.collector).__name__))

    def start(self) -> None:
        self.hung = True
        try:
            self.collector.start()
            self.started = True
            # The job's thread will call it, so it must show first that it returns.
            if self.collector.inline:
                self.collector.sample()
        except Exception as error:  # noqa: BLE001 - the boundary between a plugin and the rest
            self.fail(harmless_description(error))
        finally:
            self.hung = False

    def tell(self, notify: Callable[[Collector], object]) -> None:
        self.hung = True
        try:
            notify(self.collector)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a plugin's code
            self.declare(PluginFault(reason=harmless_description(error)))
        finally:
            self.hung = False

    def emit(self, event: Event) -> None:
        self._sampler.emit(event, self.plugin)

    def declare(self, event: Event) -> None:
        if event not in self.declared:
            self.declared.add(event)
            self.emit(event)

    def step(self, source: Hashable) -> None:
        self._sampler.on_step((self.plugin, source))

    def pids(self) -> Collection[int]:
        return self._sampler.tree.pids if self._sampler.tree else (os.getpid(),)

    def when_imported(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._awaited.append(awaited := (name, self.guard(callback)))
        import_hooks.when_imported(*awaited)

    def close(self) -> None:
        """A module that is never imported would keep the whole recorder alive."""
        while self._awaited:
            import_hooks.forget(*self._awaited.pop())

    def watch_errors(self, cls: type[BaseException]) -> None:
        self._sampler.on_error_class(cls, self.plugin)

    def guard(self, callback: Callable[..., object]) -> Callable[..., None]:
        def guarded(*args: Any, **kwargs: Any) -> None:
            if self._sampler.stopping.is_set or self._callback_errors >= _MOST_CALLBACK_ERRORS:
                return
            try:
                callback(*args, **kwargs)
            except (Exception, SystemExit) as error:
                if is_from_signal_handler(error):
                    raise
                self._callback_errors += 1
                self.declare(PluginFault(reason=harmless_description(error)))

        return guarded
