"""Note where the job asks tf.data to cache a dataset in memory."""

import sys
from typing import Any

from stormlog._plugins.kit.collector import Internal, needed_for, when_imported
from stormlog.plugin import Accumulation, Collector, user_location

DATA_CACHE = "tf.data cache"
_WHAT = "where tf.data caches in memory"
CACHE = Internal(
    "tensorflow.python.data.ops.cache_op", "CacheDataset", "what holds tf.data's caches"
)

_ADVICE = (
    'cache() with no file name keeps every element in RAM. Give it a file, cache("/path/cache"),'
    " or move it before the step that makes the elements large, or drop it."
)


def is_in_memory(filename: Any) -> bool:
    # Inside a traced function it is a symbolic tensor, whose value cannot be known.
    return hasattr(filename, "numpy") and filename._numpy() == b""


class DataCaches(Collector):
    def __init__(self) -> None:
        self._module: Any = None

    def start(self) -> None:
        when_imported(self.sink, CACHE.module, self._attach, _WHAT)

    @needed_for(_WHAT)
    def _attach(self, module: Any) -> None:
        cache, made = module._cache, self.sink.guard(self._made)

        def cache_and_note(*args: Any, **kwargs: Any) -> Any:
            dataset = cache(*args, **kwargs)
            made(dataset)
            return dataset

        self._module, self._original, self._hook = module, cache, cache_and_note
        module._cache = cache_and_note

    @needed_for(_WHAT)
    def _made(self, dataset: Any) -> None:
        if is_in_memory(dataset._filename):
            location = user_location(sys._getframe())
            self.sink.declare(
                Accumulation(what=DATA_CACHE, advice=_ADVICE, location=location, fills_itself=True)
            )

    def stop(self) -> None:
        if self._module and self._module._cache is self._hook:
            self._module._cache = self._original
