"""Note where the job asks tf.data to cache a dataset in memory."""

from typing import Any

from stormlog.plugin import Accumulation, FrameworkCollector, PrivateClass, user_location

DATA_CACHE = "tf.data cache"
CACHE = PrivateClass(
    "tensorflow.python.data.ops.cache_op", "CacheDataset", "what holds tf.data's caches"
)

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
        cache, made = module._cache, self.guard(self._made)

        def cache_and_note(*args: Any, **kwargs: Any) -> Any:
            dataset = cache(*args, **kwargs)
            made(dataset)
            return dataset

        self.patch(module, "_cache", cache_and_note)

    def _made(self, dataset: Any) -> None:
        if is_in_memory(dataset._filename):
            location = user_location()
            self.sink.declare(
                Accumulation(what=DATA_CACHE, advice=_ADVICE, location=location, fills_itself=True)
            )
