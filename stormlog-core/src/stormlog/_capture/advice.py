"""Store a plugin's advice, since the recording may be analysed where that plugin is missing."""

from collections.abc import Sequence
from functools import partial

from stormlog._model.events import Advice
from stormlog._model.interfaces import Collector


class StoredAdvice(Collector):
    every_s = 60.0

    def __init__(self, advice: Sequence[Advice]) -> None:
        self._advice = advice

    def start(self) -> None:
        for package in {package for advice in self._advice for package in advice.packages}:
            self.sink.when_imported(package, partial(self._store, package))

    def _store(self, package: str, module: object) -> None:
        for advice in self._advice:
            if package in advice.packages:
                self.sink.declare(advice)
