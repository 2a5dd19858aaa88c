"""Note where the job asks tf.data to cache a dataset in memory."""

import sys
from typing import Any

from stormlog.plugin import Accumulation, Collector, user_location

DATA_CACHE = "tf.data cache"

_ADVICE = (
    'cache() with no file name keeps every element in RAM. Give it a file, cache("/path/cache"),'
    " or move it before the step that makes the elements large, or drop it."
)


def is_in_memory(dataset: Any) -> bool:
    filename = vars(dataset).get("_filename")
    # Inside a traced function it is a symbolic tensor, whose value cannot be known.
    return hasattr(filename, "_numpy") and filename._numpy() == b""


class DataCaches(Collector):
    def __init__(self) -> None:
        self._module: Any = None

    def start(self) -> None:
        self.sink.when_imported("tensorflow.python.data.ops.cache_op", self._attach)

    def _attach(self, module: Any) -> None:
        cache, made = module._cache, self.sink.guard(self._made)

        def cache_and_note(*args: Any, **kwargs: Any) -> Any:
            dataset = cache(*args, **kwargs)
            made(dataset)
            return dataset

        self._module, self._original, self._hook = module, cache, cache_and_note
        module._cache = cache_and_note

    def _made(self, dataset: Any) -> None:
        if is_in_memory(dataset):
            location = user_location(sys._getframe())
            self.sink.declare(
                Accumulation(what=DATA_CACHE, advice=_ADVICE, location=location, fills_itself=True)
            )

    def stop(self) -> None:
        if self._module and self._module._cache is self._hook:
            self._module._cache = self._original
