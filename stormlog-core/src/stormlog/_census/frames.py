"""Read a function's variables from another thread, and leave nothing behind.

Before 3.13, `frame.f_locals` stores a copy of every variable on the frame, which would keep alive
what the job then deletes.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FrameType

_WORD = ctypes.sizeof(ctypes.c_void_p)
# From 3.11 a frame object points to its data, where some words come before the variables.
_DATA_OFFSET = object.__basicsize__ + _WORD
_FIRST_VARIABLE = 10 if sys.version_info >= (3, 14) else 9
_Slots = ctypes.POINTER(ctypes.py_object)


def names_of(code: CodeType) -> tuple[str, ...]:
    """A function's variables, in the order in which its frames store them."""
    if not code.co_flags & CO_OPTIMIZED:
        return ()
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def variables(frame: FrameType) -> dict[str, object]:
    found = {}
    if is_readable():
        for name in names_of(frame.f_code):
            with suppress(NameError, ValueError):
                found[name] = _reader(frame, name)()
    return found


def span(frame: FrameType) -> tuple[int, int]:
    """The address of the frame's code and variables, and how many words they take."""
    variables = len(names_of(frame.f_code))
    if sys.version_info >= (3, 11):
        data = ctypes.c_size_t.from_address(id(frame) + _DATA_OFFSET).value
        return data, _FIRST_VARIABLE + variables
    return id(frame), FrameType.__basicsize__ // _WORD - 1 + variables


def _reader(frame: FrameType, name: str) -> Callable[[], object]:
    """It raises NameError or ValueError while the variable is unbound."""
    if sys.version_info >= (3, 12):
        get = functools.partial(_get_variable(), id(frame), name)
    else:
        code = frame.f_code
        index = {known: index for index, known in enumerate(names_of(code))}[name]
        if sys.version_info >= (3, 11):
            slots, index = _Slots.from_address(id(frame) + _DATA_OFFSET), index + _FIRST_VARIABLE
        else:
            slots = ctypes.cast(id(frame) + FrameType.__basicsize__ - _WORD, _Slots)
        slot = get = functools.partial(slots.__getitem__, index)
        if name in code.co_cellvars or name in code.co_freevars:
            return lambda: cell.cell_contents if type(cell := slot()) is CellType else cell
    return get


@functools.cache
def _get_variable() -> Callable[[int, str], object]:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)
    return prototype(("PyFrame_GetVar", ctypes.pythonapi))


@functools.cache
def is_readable() -> bool:
    """Whether this build lays its frames out as expected, judged by addresses alone."""
    frame = sys._getframe()
    address = id(frame)
    try:
        if sys.implementation.name != "cpython":
            return False
        if sys.version_info >= (3, 12):
            return bool(_get_variable())
        elif sys.version_info >= (3, 11):  # noqa: RET505 - mypy needs the branches
            data = ctypes.c_size_t.from_address(address + _DATA_OFFSET).value
            first = data + _FIRST_VARIABLE * _WORD
        else:
            first = address + FrameType.__basicsize__ - _WORD
        return ctypes.c_size_t.from_address(first).value == address
    except AttributeError:
        return False
    finally:
        del frame
