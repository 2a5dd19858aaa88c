"""The columns of pandas' and Arrow's tables.

A subclass or an extension array may be the user's, so pandas' are read from their attributes.
"""

from collections.abc import Sequence
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._builtin.buffers.arrays import dtype_name
from stormlog._model.inspectors import Column, Outline

_SAMPLED_CELLS = 256


def _attribute(obj: object, name: str) -> Any:
    try:
        return object.__getattribute__(obj, "__dict__").get(name)
    except AttributeError:
        return None


def _class_name(obj: object) -> str:
    return str(vars(type)["__name__"].__get__(type(obj)))


def _as_numpy(values: object) -> Any:
    """The plain array that it is, or that pandas' dates and strings wrap. Else None."""
    ndarray, wrapper = loaded("numpy", "ndarray"), loaded("pandas._libs.arrays", "NDArrayBacked")
    is_category = issubclass(type(values), loaded("pandas.core.arrays.categorical", "Categorical"))
    if issubclass(type(values), wrapper) and not is_category:
        values = wrapper._ndarray.__get__(values)
    return ndarray.view(values, ndarray) if issubclass(type(values), ndarray) else None


def of_pandas(table: object) -> Outline:
    manager = _attribute(table, "_mgr")
    *headings, index = manager.axes
    length = _length(index)
    keys = _labels(headings[0]) if headings else [None]
    # `pivot`, `unstack` and `crosstab` name the headings after the column that they came from.
    is_pivoted = bool(headings) and _attribute(headings[0], "_name") is not None
    found: dict[int, Column] = {}
    addresses: set[int] = set()
    for block in manager.blocks:
        array = _as_numpy(block.values)
        for row, position in enumerate(block.mgr_locs if headings else [0]):
            if array is None:
                column = Column(value=block.values, dtype=_class_name(block.values), length=length)
                is_dummy = column.dtype in ("SparseArray", "BooleanArray")
            else:
                cells = array[row] if array.ndim == 2 else array
                column, is_dummy = _in_block(cells, addresses), _is_indicator(cells)
            column.key_is_data = is_pivoted or is_dummy
            column.key, found[position] = keys[position], column
    columns = [found[position] for position in sorted(found)]
    items = of_index(index).items
    attributes = {
        "index": Column(value=index, dtype=_class_name(index), length=length, items=items)
    }
    if headings:
        return Outline(shape=(length, len(columns)), columns=columns, attributes=attributes)
    attributes["values"] = columns[0]
    return Outline(shape=(length,), dtype=columns[0].dtype, attributes=attributes)


def _is_indicator(cells: Any) -> bool:
    """Whether it could come from `get_dummies`, which makes any type of number on request."""
    if cells.dtype.kind not in "iuf":
        return bool(cells.dtype.kind == "b")
    return set(cells[:: len(cells) // _SAMPLED_CELLS + 1].tolist()) in ({0}, {0, 1})


def _in_block(cells: Any, addresses: set[int]) -> Column:
    """Columns of one type lie in one array, and one that was assigned from another is that one."""
    owner, ndarray = cells, type(cells)
    while issubclass(type(base := ndarray.base.__get__(owner)), ndarray):
        owner = base
    address = cells.__array_interface__["data"][0]
    own_bytes = 0 if address in addresses else cells.nbytes
    addresses.add(address)
    items = cells if cells.dtype.kind == "O" else ()
    dtype = dtype_name(cells.dtype)
    return Column(value=owner, own_bytes=own_bytes, dtype=dtype, length=len(cells), items=items)


def of_index(index: object) -> Outline:
    array = _as_numpy(_attribute(index, "_data"))
    if array is None:
        return Outline(shape=(_length(index),))
    items = array if array.dtype.kind == "O" else ()
    return Outline(shape=array.shape, dtype=dtype_name(array.dtype), items=items)


def _length(index: object) -> int:
    if (numbers := _attribute(index, "_range")) is not None:
        return len(numbers)
    if (codes := _attribute(index, "_codes")) is not None:
        return len(codes[0])
    data = _attribute(index, "_data")
    if (array := _as_numpy(data)) is not None:
        return len(array)
    module = vars(type)["__module__"].__get__(type(data))
    return len(data) if type(module) is str and module.partition(".")[0] == "pandas" else 0


def _labels(index: object) -> Sequence[object]:
    """None stands for a label that is no string or number, such as one of several levels."""
    data = _attribute(index, "_data")
    if (numbers := _attribute(index, "_range")) is not None:
        return list(numbers)
    if (array := _as_numpy(data)) is not None and array.dtype.kind in "Oiu":
        return list(array.tolist())
    if (strings := _attribute(data, "_pa_array")) is not None and "string" in str(strings.type):
        return list(strings.to_pylist())
    return [None] * _length(index)


def of_arrow_table(table: Any) -> Outline:
    columns = []
    for key, values in zip(table.schema.names, table.columns, strict=True):
        column = Column(key=key, value=values, dtype=_arrow_type(values), length=len(values))
        buffers = (b for chunk in getattr(values, "chunks", [values]) for b in chunk.buffers())
        # The columns of a table that was read from a stream are slices of one buffer.
        if any(buffer is not None and buffer.parent is not None for buffer in buffers):
            column.value, column.own_bytes = table, values.get_total_buffer_size()
        column.key_is_data = column.dtype == "bool"
        columns.append(column)
    return Outline(shape=(table.num_rows, len(columns)), columns=columns)


def of_arrow_array(array: Any) -> Outline:
    return Outline(shape=(len(array),), dtype=_arrow_type(array))


def _arrow_type(array: Any) -> str:
    """Without the names of a nested type's fields."""
    return str(array.type).partition("<")[0]
