"""Open autograd's `SavedTensor` without unpacking it.

To unpack would run the job's hook, which may recompute a checkpoint or copy to a device. It would
also fail for a tensor that has been changed in place.
"""

import ctypes
import sys
from typing import Any, NamedTuple

_WORD = ctypes.sizeof(ctypes.c_void_p)
_PYTHON_HOOKS = b"N5torch8autograd20PySavedVariableHooksE"


class Saved(NamedTuple):
    # The tensor, or what a pack hook returned for it. None once it has been freed.
    data: object
    unpack_hook: object


def opened(torch: Any, saved: Any) -> Saved | None:
    """None if it cannot be read, as with hooks written in C++."""
    if not hasattr(type(saved), "data"):
        return _from_memory(torch, saved)
    try:
        return Saved(saved.data, saved.unpack_hook)
    except RuntimeError:
        return None


def _from_memory(torch: Any, saved: object) -> Saved | None:
    """Before 2.10 Python is shown no field. The layouts are those of these releases' headers."""
    release = tuple(map(int, str(torch.__version__).split(".")[:2]))
    if not (2, 4) <= release <= (2, 10) or _WORD != 8:
        return None
    # pybind11 keeps the address of the C++ object first.
    variable = _word(id(saved) + object.__basicsize__, 0)
    # saved_variable.h: `data_` comes first, and 2.4 has one more field before `hooks_`.
    if hooks := _word(variable, 8 if release == (2, 4) else 7):
        if _class_name(hooks) != _PYTHON_HOOKS:
            return None
        # python_saved_variable_hooks.h: the vtable, `pack_hook_`, `unpack_hook_` and `data_`.
        return Saved(_object(hooks, 3), _object(hooks, 2))
    tensor = _word(variable, 0)
    # What was freed or never given points to a stand-in, whose references are not counted.
    if not ctypes.c_uint32.from_address(tensor + _WORD).value:
        return Saved(None, None)
    # It gives the Python object that the tensor has already. To call the class would initialize it.
    return Saved(torch._C.TensorBase.__new__(torch.Tensor, cdata=tensor), None)


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value


def _object(address: int, index: int) -> object:
    is_set = _word(address, index)
    return ctypes.py_object.from_address(address + index * _WORD).value if is_set else None


def _class_name(address: int) -> bytes | None:
    """Of a C++ object with virtual functions. Microsoft's compiler keeps it elsewhere."""
    if sys.platform == "win32" or not (type_info := _word(_word(address, 0), -1)):
        return None
    # On Apple's processors the top bit is a flag.
    return ctypes.string_at(_word(type_info, 1) & (2**63 - 1))
