"""Measure pandas' and Arrow's objects, each as one whole."""

import bisect
import gc
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._builtin.buffers import columns
from stormlog._model.inspectors import Buffer, Contents, Inspector, Outline
from stormlog._model.records import HOST
from stormlog._process.host.mappings import mapped_files

_OF_PANDAS = (("pandas.core.generic", "NDFrame"), ("pandas.core.indexes.base", "Index"))
# By each class of Arrow's, the way to its buffers.
_OF_ARROW: dict[str, Callable[[Any], Iterable[Any]]] = {
    "Buffer": lambda buffer: [buffer],
    "Array": lambda array: _of_arrays([array]),
    "ChunkedArray": lambda column: _of_arrays(column.chunks),
    "RecordBatch": lambda batch: _of_arrays(batch.columns),
    "Table": lambda table: _of_arrays(part for column in table.columns for part in column.chunks),
}


def _of_arrays(arrays: Iterable[Any]) -> Iterable[Any]:
    for array in arrays:
        yield from array.buffers()
        if isinstance(array, loaded("pyarrow.lib", "DictionaryArray")):
            yield from _of_arrays([array.dictionary])


def _inherits(cls: type, module: str, name: str) -> bool:
    return isinstance(base := loaded(module, name), type) and type.__subclasscheck__(base, cls)


class Tables(Inspector):
    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        if any(_inherits(cls, module, name) for module, name in _OF_PANDAS):
            return lambda frame: Contents(referents={}, parts=gc.get_referents(frame))
        for name, buffers_of in _OF_ARROW.items():
            if _inherits(cls, "pyarrow.lib", name):
                return _arrow_reader(buffers_of)
        return None

    def outline(self, array: object) -> Outline | None:
        cls = type(array)
        if _inherits(cls, "pandas.core.generic", "NDFrame"):
            return columns.of_pandas(array)
        if _inherits(cls, "pandas.core.indexes.base", "Index"):
            return columns.of_index(array)
        if any(_inherits(cls, "pyarrow.lib", name) for name in ("Table", "RecordBatch")):
            return columns.of_arrow_table(array)
        if any(_inherits(cls, "pyarrow.lib", name) for name in ("Array", "ChunkedArray")):
            return columns.of_arrow_array(array)
        return None


def _arrow_reader(buffers_of: Callable[[Any], Iterable[Any]]) -> Callable[[object], Contents]:
    edges = _edges_of_mapped_files()

    def read(obj: object) -> Contents:
        sizes: dict[int, int] = {}
        for buffer in buffers_of(obj):
            while buffer is not None and buffer.parent is not None:
                buffer = buffer.parent
            if buffer is None or not buffer.is_cpu:
                continue
            # A data set is often a mapped file, which is none of the job's own memory.
            is_own = not bisect.bisect(edges, buffer.address) % 2 if edges else buffer.is_mutable
            if is_own:
                sizes[buffer.address] = max(buffer.size, sizes.get(buffer.address, 0))
        share = _shown_share(obj, sum(sizes.values()))
        buffers = [
            Buffer(device=HOST, address=at, size_bytes=size, visible_bytes=round(share * size))
            for at, size in sizes.items()
        ]
        return Contents(buffers=buffers, referents={})

    return read


def _shown_share(obj: Any, own_bytes: int) -> float:
    """A slice keeps its parent's buffers whole."""
    with suppress(AttributeError, TypeError, NotImplementedError):
        return min(int(obj.nbytes) / own_bytes, 1) if own_bytes else 1
    return 1


def _edges_of_mapped_files() -> list[int]:
    """Where each begins and ends, in order. Shared memory is the job's own."""
    files = (file for file in mapped_files() if not file.path.startswith((b"/dev/", b"/memfd:")))
    return [edge for file in files for edge in (file.start, file.end)]
