"""Note where the job asks tf.data to cache a dataset in memory, and how long it goes on working."""

from functools import partial
from types import FrameType
from typing import Any

from stormlog.plugin import (
    Accumulation,
    FrameworkCollector,
    PrivateClass,
    Readings,
    Series,
    series_names,
    user_location,
)
from stormlog.tensorflow._lookups import WatchedMethod

DATA_CACHE = "tf.data cache"
CACHE = PrivateClass(
    "tensorflow.python.data.ops.cache_op", "CacheDataset", "what holds tf.data's caches"
)

_COUNTED = {
    "tensorflow.python.data.ops.iterator_ops": ("OwnedIterator", "_next_internal"),
    "tensorflow.python.eager.polymorphic_function.polymorphic_function": ("Function", "_call"),
}
_CALLS = Series(series_names.FRAMEWORK_CALLS, unit="count", kind="counter")
_ADVICE = (
    'cache() with no file name keeps every element in RAM. Give it a file, cache("/path/cache"),'
    " or move it before the step that makes the elements large, or drop it."
)


def is_in_memory(filename: Any) -> bool:
    # Inside a traced function it is a symbolic tensor, whose value cannot be known.
    return hasattr(filename, "numpy") and filename._numpy() == b""


class DataCaches(FrameworkCollector):
    module_name, measures = CACHE.module, "where tf.data caches in memory"

    def attach(self, module: Any) -> None:
        self._has_cache, self._calls = False, 0
        cache, made = module._cache, self.guard(self._made)

        def cache_and_note(*args: Any, **kwargs: Any) -> Any:
            dataset = cache(*args, **kwargs)
            made(dataset)
            return dataset

        self.patch(module, "_cache", cache_and_note)

    def _made(self, dataset: Any) -> None:
        if not is_in_memory(dataset._filename):
            return
        location = user_location()
        self.sink.declare(
            Accumulation(what=DATA_CACHE, advice=_ADVICE, location=location, fills_itself=True)
        )
        if not self._has_cache:
            self._has_cache = True
            for module, names in _COUNTED.items():
                self.when_imported(module, partial(self._watch, *names), "how long a cache is used")

    def _watch(self, owner: str, method: str, module: Any) -> None:
        """A cache has levelled off only if the job works on, and not if it idles after its loop."""
        cls = getattr(module, owner)
        self.patch(cls, method, WatchedMethod(vars(cls)[method], self._count))

    def _count(self, instance: object, caller: FrameType) -> None:
        self._calls += 1

    def read(self, module: Any) -> Readings | None:
        return {_CALLS: self._calls} if self._calls else None
