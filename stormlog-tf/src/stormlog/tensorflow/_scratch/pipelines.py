"""Record what the buffers of each tf.data pipeline can hold, by the line that built each stage."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import attrs

from stormlog.plugin import HOST, FrameworkCollector, PeakPart, Scratch, ScratchLog, made_here
from stormlog.tensorflow._caches import is_in_memory
from stormlog.tensorflow._lookups import WatchedMethod

_OPS = "tensorflow.python.data.ops"
# The class of the stage that each method makes, in the module `METHOD_op`.
_STAGES = {"shuffle": "_ShuffleDataset", "prefetch": "_PrefetchDataset", "cache": "CacheDataset"}
_WAITS = ("get_next", "get_next_as_optional", "iterator_get_next", "iterator_get_next_as_optional")
# For a buffer whose size depends on the data.
_UNBOUNDED = 2**50
_MOST_STAGES = 1000


class Pipelines(FrameworkCollector):
    module_name, measures = f"{_OPS}.iterator_ops", "the buffers of tf.data"
    traces = True

    def attach(self, module: Any) -> None:
        self._log = ScratchLog(self.sink)
        self._stages: WeakKeyDictionary[Any, tuple[str, PeakPart]] = WeakKeyDictionary()
        self._watch(module.OwnedIterator, "_create_iterator", self._iterated)
        for method in _STAGES:
            self.when_imported(
                f"{_OPS}.{method}_op", partial(self._watch_stage, method), self.measures
            )

    def _watch_stage(self, method: str, module: Any) -> None:
        self._watch(getattr(module, _STAGES[method]), "__init__", partial(self._built, method))

    def _watch(self, cls: type, name: str, heard: Callable[[Any, FrameType], None]) -> None:
        self.patch(cls, name, WatchedMethod(vars(cls)[name], self.guard(heard)))

    def _built(self, method: str, stage: Any, caller: FrameType) -> None:
        if self._log.budget.credit_s > 0:
            with self._log.budget.spend():
                self._stages[stage] = method, made_here()

    def _iterated(self, iterator: Any, caller: FrameType) -> None:
        if self._log.budget.credit_s > 0:
            with self._log.budget.spend():
                found = list(self._buffers(caller.f_locals["dataset"]))
                bounded = tuple(part for part in found if part.bytes < _UNBOUNDED)
                possible = bounded, tuple(part for part in found if part not in bounded)
                self._log.add(
                    Scratch(devices=(HOST,), possible=possible, call=made_here(), waits=_WAITS)
                )

    def _buffers(self, dataset: Any) -> Iterator[PeakPart]:
        stages = [dataset]
        for stage, _ in zip(stages, range(_MOST_STAGES), strict=False):
            stages += stage._inputs()
            method, line = self._stages.get(stage, ("", None))
            if line and (size := _capacity(method, stage)):
                named = attrs.evolve(line, holder=f"the buffer of {method}()", operation=None)
                yield attrs.evolve(named, bytes=size, role="other arrays")


def _capacity(method: str, stage: Any) -> int:
    if method == "cache" and not is_in_memory(stage._filename):
        return 0
    fields = zip(stage._flat_shapes, stage._flat_types, strict=True)
    sizes = [_items(s, stage) * (t.size if t.is_numeric else t.is_bool) for s, t in fields]
    count = _length(stage) if method == "cache" else _value(stage._buffer_size)
    if count > 0 and all(sizes):
        return min(count * sum(sizes), _UNBOUNDED)
    # With no bound to go by, a prefetch is taken to be small.
    return _UNBOUNDED * (method != "prefetch")


def _length(stage: Any) -> int:
    """0 if it is unknown. Inside a traced function, to ask would add to the job's graph."""
    from_outside = (
        hasattr(stage._variant_tensor, "_numpy") and sys.modules["tensorflow"].executing_eagerly()
    )
    return _value(stage.cardinality()) if from_outside else 0


def _items(shape: Any, stage: Any) -> int:
    """0 if it is unknown. A batch's own length is, since the last may be shorter."""
    if shape.is_fully_defined() or not shape.rank:
        return int(shape.num_elements() or 0)
    while stage is not None and not hasattr(stage, "_batch_size"):
        stage = getattr(stage, "_input_dataset", None)
    return _value(stage._batch_size) * (shape[1:].num_elements() or 0) if stage is not None else 0


def _value(tensor: Any) -> int:
    """0 if it is symbolic, as inside a traced function, or left for TensorFlow to choose."""
    return max(int(tensor._numpy()), 0) if hasattr(tensor, "_numpy") else 0
