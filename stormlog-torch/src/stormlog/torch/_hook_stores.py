"""Find where a saved-tensor hook keeps its tensors, when it hands autograd only a key.

They are the containers that the unpack hook's code names, itself or in the functions that it calls.
The rest of what it could reach, such as the data set of a trainer whose method it is, is left out.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from stormlog.torch._attributes import attributes, mro_of, namespace_of

_MOST_OBJECTS = 64
_WRAPPERS = (MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod, property)
_PLAIN = (int, float, str, bytes, type(None))


def stores(torch: Any, hook: object, packed: object) -> Iterator[object]:
    waiting, seen = deque([hook, packed]), set[int]()
    # The names that the code met so far uses, and the namespaces in which it may look them up.
    names = {"__call__": None}
    spaces: list[Mapping[str, object]] = []
    while waiting and len(seen) < _MOST_OBJECTS:
        obj: Any = waiting.popleft()
        cls = type(obj)
        if id(obj) in seen or issubclass(cls, (*_PLAIN, torch.Tensor)):
            continue
        seen.add(id(obj))
        if cls is FunctionType:
            if _may_keep_a_store(obj.__globals__):
                used = dict.fromkeys(obj.__code__.co_names)
                waiting += _variables(obj)
                waiting += _named(used, [obj.__globals__, *spaces])
                names |= used
        elif issubclass(cls, _WRAPPERS):
            waiting += gc.get_referents(obj)
        elif cls is partial:
            waiting += (obj.func, *obj.args, *obj.keywords.values())
        else:
            if _is_container(torch, cls):
                yield obj
            spaces += (own := _namespaces(obj))
            waiting += _named(names, own)


def _may_keep_a_store(module: dict[str, Any]) -> bool:
    name = dict.get(module, "__name__")
    package = name.partition(".")[0] if type(name) is str else ""
    return package != "torch" and package not in sys.stdlib_module_names


def _variables(function: FunctionType) -> list[object]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [*gc.get_referents(*function.__closure__ or ()), *defaults]


def _named(names: Mapping[str, None], spaces: list[Mapping[str, object]]) -> list[object]:
    return [space[name] for space in spaces for name in names if name in space]


def _is_container(torch: Any, cls: type) -> bool:
    has_items = any("__getitem__" in namespace_of(base) for base in mro_of(cls))
    return has_items and not issubclass(cls, torch.nn.Module)


def _namespaces(obj: Any) -> list[Mapping[str, object]]:
    if issubclass(type(obj), ModuleType):
        module = vars(ModuleType)["__dict__"].__get__(obj)
        return [module] if _may_keep_a_store(module) else []
    if issubclass(type(obj), type):
        return list(map(namespace_of, mro_of(obj)[:-1]))
    return [attributes(obj), *map(namespace_of, mro_of(type(obj))[:-1])]
