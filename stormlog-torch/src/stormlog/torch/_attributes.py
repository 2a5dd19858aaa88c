"""Read the attributes of the job's objects, with no property, `__getattr__` or metaclass run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__


def module_of(cls: type) -> str:
    name = namespace_of(cls).get("__module__")
    return name if type(name) is str else ""


def attributes(obj: object) -> dict[str, Any]:
    """Those in its dict and its slots."""
    found: dict[str, Any] = {}
    has_read_dict = False
    for base in mro_of(type(obj)):
        namespace = namespace_of(base)
        if not has_read_dict and type(getter := namespace.get("__dict__")) is GetSetDescriptorType:
            has_read_dict = True
            if issubclass(type(own := getter.__get__(obj)), dict):
                found |= {key: value for key, value in dict.items(own) if type(key) is str}
        for name, slot in namespace.items() if "__slots__" in namespace else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(obj)
    return found
