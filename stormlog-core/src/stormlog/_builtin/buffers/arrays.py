"""Measure NumPy's arrays and Python's own buffers."""

import ctypes
from collections.abc import Callable
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._model.inspectors import Buffer, Contents, Inspector, Outline
from stormlog._model.records import HOST

_LEAST_DESCRIBED_BYTES = 64 * 1024


class Buffers(Inspector):
    is_safe_beside_the_job = True

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        ndarray = loaded("numpy", "ndarray")
        # The job may have a file of its own with such a name.
        if isinstance(ndarray, type) and issubclass(cls, ndarray):
            return _array_reader(ndarray, has_attributes=cls is not ndarray)
        if cls is memoryview:
            return _read_view
        if issubclass(cls, ctypes.Array):
            return _read_ctypes
        if isinstance(mmap := loaded("mmap", "mmap"), type) and issubclass(cls, mmap):
            # How much of a mapping is in memory cannot be told from here, and most are files.
            return lambda obj: Contents(referents={})
        return None

    def shape(self, array: object) -> tuple[int, ...] | None:
        ndarray = loaded("numpy", "ndarray")
        is_numpys = isinstance(ndarray, type) and issubclass(type(array), ndarray)
        return ndarray.shape.__get__(array) if is_numpys else None

    def outline(self, array: object) -> Outline | None:
        if (shape := self.shape(array)) is None:
            return None
        ndarray = loaded("numpy", "ndarray")
        dtype = ndarray.dtype.__get__(array)
        items = ndarray.flat.__get__(array) if dtype.kind == "O" else ()
        return Outline(shape=shape, dtype=dtype_name(dtype), items=items)


def dtype_name(dtype: Any) -> str:
    # `name` is Python code of NumPy's, which imports.
    return str(dtype.type.__name__.rstrip("_"))


def _array_reader(ndarray: Any, *, has_attributes: bool) -> Callable[[object], Contents]:
    # A subclass may have properties of these names.
    size_of, base_of = ndarray.nbytes.__get__, ndarray.base.__get__

    def read(array: object) -> Contents:
        owner, base = array, base_of(array)
        while issubclass(type(base), ndarray):
            owner, base = base, base_of(base)
        # The first field after the object's header, in every release of NumPy.
        address = ctypes.c_size_t.from_address(id(owner) + object.__basicsize__).value
        size = size_of(owner)
        if base is not None:
            # The windows of `sliding_window_view` overlap, and its base is no array.
            axes = zip(ndarray.shape.__get__(owner), ndarray.strides.__get__(owner), strict=True)
            span = sum((length - 1) * abs(stride) for length, stride in axes)
            size = size and min(size, span + ndarray.itemsize.__get__(owner))
        buffer = Buffer(device=HOST, address=address, size_bytes=size, visible_bytes=size_of(array))
        dtype = ndarray.dtype.__get__(owner)
        if size >= _LEAST_DESCRIBED_BYTES:
            buffer.shape, buffer.dtype = ndarray.shape.__get__(owner), dtype_name(dtype)
        return Contents(
            buffers=[buffer],
            base=base,
            referents=None if has_attributes else {},
            parts=ndarray.flat.__get__(owner) if dtype.kind == "O" else (),
        )

    return read


def _read_view(view: Any) -> Contents:
    try:
        owner, shown = view.obj, view.nbytes
    except ValueError:  # released
        return Contents(referents={})
    buffer = Buffer(device=HOST, address=id(owner), size_bytes=shown)
    return Contents(buffers=[buffer], base=owner, referents={})


def _read_ctypes(array: Any) -> Contents:
    buffer = Buffer(device=HOST, address=ctypes.addressof(array), size_bytes=ctypes.sizeof(array))
    return Contents(buffers=[buffer], referents={})
