"""How to size and open the instances of a class, without running any of its code.

Every look goes through a C descriptor, so no property, `__getattr__`, `__len__`, `__iter__`,
`__sizeof__` or metaclass of the user's is ever called.
"""

import builtins
import enum
import functools
import gc
import io
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import c_void_p, py_object
from itertools import chain, count, repeat, takewhile
from typing import Any, NamedTuple, cast

from stormlog._census import frames
from stormlog._census.gaps import last_first
from stormlog._census.inspector_faults import Faults
from stormlog._model.events import Settings
from stormlog._model.inspectors import Contents, Inspector, Role
from stormlog._model.redaction.names import is_wordlike
from stormlog._model.redaction.values import (
    HIDDEN,
    is_given,
    is_harmless_key,
    is_literal,
    is_value,
)
from stormlog._model.source import is_user_file
from stormlog._process.interpreter import c_api
from stormlog._process.raw_memory import BODY, WORD, read_words

ANY_ITEM = "[*]"

_HAS_GC, _MANAGED_DICT, _IMMUTABLE = 1 << 14, 1 << 4, 1 << 8
_ALIGNMENT = 16
_CONTAINERS: tuple[type, ...] = (dict, list, tuple, deque, set, frozenset)
_GENERATORS = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}
_NEVER_MEASURED = (
    *(types.ModuleType, types.CodeType, types.NoneType, bool, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
_RESETTERS = ("reset", "reset_state", "reset_mock", "clear")
_NOTHING = Contents(referents={})
LRU_CACHE: type = type(functools.lru_cache(len))
_cache_info = vars(LRU_CACHE)["cache_info"]
_PLAIN_NAMES = {
    *vars(builtins),
    *(cls.__name__ for cls in vars(types).values() if type(cls) is type),
}

mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__
globals_of: Callable[[object], dict[str, Any]] = vars(types.ModuleType)["__dict__"].__get__
_flags_of: Callable[[type], int] = vars(type)["__flags__"].__get__
_module_of: Callable[[type], object] = vars(type)["__module__"].__get__


class Variable(NamedTuple):
    """A step to a name that stands by itself, such as a local: `name` followed by `scope`."""

    name: str
    scope: str = ""
    is_users: bool = True


# A step from an object to another: ".attribute", "[key]", a Variable, or "" if it has no name.
Step = str | Variable
# Some of an object's referents: a way to spell their steps, their keys, and themselves.
Table = tuple[Callable[[Any], Step], Iterable[Any], Iterable[object]]


class Kind(enum.Enum):
    SKIPPED = enum.auto()
    LEAF = enum.auto()
    MEASURED = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()


def attribute(key: object) -> Step:
    if type(key) is not str:
        return ""
    # `setattr` makes a name of anything.
    is_harmless = (key.isidentifier() and is_wordlike(key) and not is_given(key)) or is_value(key)
    return f".{key if is_harmless else HIDDEN}"


def item(key: object) -> Step:
    return f"[{key!r}]" if is_harmless_key(key) else ANY_ITEM


def unnamed(key: object) -> Step:
    return ""


def module_of(cls: type) -> str:
    with suppress(AttributeError):
        if type(name := _module_of(cls)) is str:
            return name
    return ""


def scope_of(code: types.CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name).replace(".<locals>", "()") + "()"


def frame_table(frame: types.FrameType) -> Table:
    found, code = frames.variables(frame), frame.f_code
    scope, is_users = f" in {scope_of(code)}", is_user_file(code.co_filename)
    return (lambda name: Variable(name, scope, is_users)), found, found.values()


class Layout:
    """It holds its class, so that the class's id stays its own for the length of a census."""

    def __init__(
        self,
        cls: type,
        inspectors: Sequence[Inspector],
        user_modules: Collection[str],
        reads_native: bool,
        faults: Faults,
    ) -> None:
        self.cls, self.name, self._faults = cls, name_of(cls), faults
        module, bases = module_of(cls), mro_of(cls)
        self.is_users = module in user_modules
        self.container: Any = next((c for c in _CONTAINERS if issubclass(cls, c)), None)
        self.is_builtin_container = cls is self.container or cls is OrderedDict
        flags = _flags_of(cls)
        # `__sizeof__` leaves out what lies before an object, and the values of its attributes.
        self._header_bytes = _ALIGNMENT * (bool(flags & _HAS_GC) + bool(flags & _MANAGED_DICT))
        self.bytes_per_referent = WORD if flags & _MANAGED_DICT and not self.container else 0
        self._size_of: Callable[[object], int] = next(
            method
            for base in bases
            if type(method := namespace_of(base).get("__sizeof__")) is types.MethodDescriptorType
        )
        if issubclass(cls, io.StringIO):
            self._size_of = _size_of_text
        self._has_dict, self._slots = _attribute_descriptors(bases)

        self.inspector: Inspector | None = None
        self.read: Callable[[object], Contents] | None = None
        self.role: Role | None = None
        self.technique_readers: list[tuple[Inspector, Callable[[object], Iterable[Any]]]] = []
        self.attribute_tables: list[str] = []
        ask: Any = faults.ask
        for inspector in inspectors:
            if not self.read and (read := ask(inspector, Callable, inspector.reader, cls)):
                self.inspector, self.read = inspector, read
            self.role = self.role or ask(inspector, str, inspector.role, cls)
            may_read = bool(reads_native or inspector.is_safe_beside_the_job)
            for reader in (inspector.technique_reader, inspector.settings_reader) * may_read:
                if read := ask(inspector, Callable, reader, cls):
                    self.technique_readers.append((inspector, read))
            self.attribute_tables += ask(inspector, list, list, inspector.attribute_tables) or ()

        self.kind = self._kind(module)
        package = module.partition(".")[0]
        # Some extension types leave their module unset, which reads as "builtins".
        plain = self.name in _PLAIN_NAMES if package == "builtins" else package == "numpy"
        plain |= package in sys.stdlib_module_names and package != "builtins"
        self.is_opaque = self.kind is Kind.LEAF and not plain and not self.is_users
        if self.inspector and not (reads_native or self.inspector.is_safe_beside_the_job):
            self.read, self.kind, self.is_opaque = None, Kind.LEAF, True
        self._is_native = any(
            base is not object and base is not self.container and _has_hidden_referents(base)
            for base in bases
        )

    def _kind(self, module: str) -> Kind:
        cls = self.cls
        if issubclass(cls, _NEVER_MEASURED) or module.startswith("stormlog._"):
            return Kind.SKIPPED
        if self.read:
            return Kind.MEASURED
        if issubclass(cls, type):
            return Kind.CLASS
        if cls is types.FunctionType:
            return Kind.FUNCTION
        return Kind.OBJECT if _flags_of(cls) & _HAS_GC else Kind.LEAF

    @functools.cached_property
    def resetter(self) -> str | None:
        """A method that promises by its name to let go of what an instance has gathered."""
        spaces = [] if self.container or self.kind is Kind.CLASS else mro_of(self.cls)
        return next((n for n in _RESETTERS for base in spaces if n in namespace_of(base)), None)

    @functools.cached_property
    def _spelled(self) -> set[str]:
        """The attributes that its methods use."""
        members = (each for base in mro_of(self.cls) for each in list(namespace_of(base).values()))
        methods = (each for each in members if type(each) is types.FunctionType)
        return {name for method in methods for name in method.__code__.co_names}

    def _attribute(self, key: object) -> Step:
        """An instance's dict may be filled with data, as by `SimpleNamespace(**tokens)`."""
        if type(key) is not str:
            return ""
        if (step := attribute(key)) == f".{key}" and (is_literal(key) or is_value(key)):
            return step
        # What `__setstate__` gets from a pickle is no literal either.
        return f".{key if key in self._spelled and not is_given(key) else HIDDEN}"

    def contents(self, obj: object) -> Contents:
        """What the class's inspector says that this instance holds."""
        found = self.read and self._faults.ask(self.inspector, Contents, self.read, obj)
        return found or _NOTHING

    def techniques(self, objects: Sequence[object]) -> Iterator[str | Settings]:
        """Those that these instances show to be in use, and their settings."""
        for inspector, read in self.technique_readers:
            found = chain.from_iterable(map(read, objects))
            names = (each if isinstance(each, Settings) else str(each) for each in found)
            yield from self._faults.ask(inspector, set, set, names) or ()

    def bytes_of(self, objects: Iterable[object]) -> int:
        """Of these instances themselves, each rounded up as Python's allocator does."""
        padded = map((self._header_bytes + _ALIGNMENT - 1).__add__, map(self._size_of, objects))
        return sum(map((-_ALIGNMENT).__and__, padded))

    def length(self, obj: Any) -> int:
        """The number of items, or -1 for what is no container."""
        if self.cls is LRU_CACHE:
            return int(_cache_info(obj).currsize)
        return int(self.container.__len__(obj)) if self.container else -1

    def most_items(self, obj: Any) -> int | None:
        limit = None
        if self.container is deque:
            limit = vars(deque)["maxlen"].__get__(obj)
        elif self.cls is LRU_CACHE:
            limit = _cache_info(obj).maxsize
        return limit

    def newest_first(self, obj: Any) -> list[Iterator[object]]:
        """Its items, and then their keys if they have any."""
        container = self.container
        if container is None:
            return _cache_entries(obj)
        if container is dict:
            return [reversed(dict.values(obj)), reversed(dict.keys(obj))]
        if container in (list, tuple):
            return [last_first(obj, container)]
        return [(container.__reversed__ if container is deque else container.__iter__)(obj)]

    def referents(self, objects: Sequence[Any]) -> list[object]:
        """What these instances refer to. The collector leaves out keys that are all strings."""
        found = gc.get_referents(*objects)
        if self.container is dict:
            found += chain.from_iterable(map(dict.keys, objects))
        elif issubclass(self.cls, io.BytesIO):
            # Python 3.14 lists its buffer, which its size includes already.
            found = [referent for referent in found if type(referent) is not bytes]
        return found

    def frame(self, obj: Any) -> types.FrameType | None:
        if self.cls is types.FrameType:
            return cast(types.FrameType, obj)
        return getattr(obj, _GENERATORS[id(self.cls)]) if id(self.cls) in _GENERATORS else None

    def attributes(self, obj: object) -> dict[Any, object] | None:
        if not self._has_dict or self.kind in (Kind.FUNCTION, Kind.CLASS):
            return None
        # A proxy written in C, such as wrapt's, would pass `__dict__` on to the object behind it.
        get_dict = c_api("PyObject_GenericGetDict", c_void_p, c_void_p, returns=py_object)
        try:
            found = get_dict(id(obj), None)
        except AttributeError:
            return None
        return found if issubclass(type(found), dict) else None

    def tables(self, obj: Any, *, with_items: bool = True) -> Iterator[Table]:
        """Everything that `obj` refers to, with the names that lead there."""
        cls = self.cls
        if self.kind is Kind.FUNCTION:
            yield from _function_tables(obj)
        elif self.kind is Kind.CLASS:
            yield (attribute, *_columns(namespace_of(obj).items()))
        elif cls is types.FrameType:
            yield frame_table(obj)
        elif id(cls) in _GENERATORS:
            if frame := self.frame(obj):
                yield frame_table(frame)
            yield unnamed, count(), gc.get_referents(obj)
        elif cls is types.MethodType:
            yield attribute, ("__self__", "__func__"), (obj.__self__, obj.__func__)
        elif cls is types.TracebackType:
            yield unnamed, count(), (obj.tb_frame, obj.tb_next)
        else:
            yield from self._instance_tables(obj, with_items)

    def _instance_tables(self, obj: Any, with_items: bool) -> Iterator[Table]:
        if (found := self.attributes(obj)) is not None:
            for name in self.attribute_tables:
                if issubclass(type(table := dict.get(found, name)), dict):
                    yield (_member, *_columns(dict.items(table)))  # type: ignore[arg-type]
            yield (self._attribute, *_columns(dict.items(found)))
        for name, get in self._slots:
            with suppress(AttributeError):
                yield attribute, (name,), (get(obj),)
        if issubclass(self.cls, BaseException):
            for name in ("__traceback__", "__context__", "__cause__"):
                yield attribute, (name,), (vars(BaseException)[name].__get__(obj),)
        if with_items:
            if self.container is dict:
                keys, values = _columns(dict.items(obj))
                yield item, keys, values
                yield unnamed, count(), keys
            elif self.container in (set, frozenset):
                yield item, repeat(None), list(self.container.__iter__(obj))
            elif self.cls is list or self.cls is tuple:
                # The collector passes over gaps, and lists the last item first.
                yield item, count(), gc.get_referents(obj)[::-1]
            elif self.container:
                fields = namespace_of(self.cls).get("_fields")
                named = type(fields) is tuple and self.container is tuple
                values = tuple(self.container.__iter__(obj))
                yield (attribute, fields or (), values) if named else (item, count(), values)
            elif self.cls is LRU_CACHE:
                yield item, repeat(None), list(chain(*_cache_entries(obj)))
            if self._is_native:
                yield unnamed, count(), [r for r in self.referents([obj]) if r is not found]
        if self.is_users:
            yield (lambda name: Variable(name)), (self.name,), (self.cls,)


class Layouts(dict[int, Layout]):
    """By the id of the class, since to hash a class would ask its metaclass."""

    def __init__(
        self, inspectors: Sequence[Inspector], user_modules: Collection[str], reads_native: bool
    ) -> None:
        self.faults = Faults()
        self._arguments = inspectors, user_modules, reads_native, self.faults

    def of(self, obj: object) -> Layout:
        if (layout := self.get(id(type(obj)))) is None:
            layout = self[id(type(obj))] = Layout(type(obj), *self._arguments)
        return layout


def _columns(pairs: Iterable[tuple[Any, object]]) -> tuple[Sequence[Any], Sequence[object]]:
    columns = tuple(zip(*pairs, strict=True))
    return (columns[0], columns[1]) if columns else ((), ())


def _member(key: object) -> Step:
    is_position = type(key) is str and key.isdecimal() and is_value(key)
    return f"[{key}]" if is_position else attribute(key)


def cache_store(cache: object) -> dict[object, object]:
    """The dict in which an `lru_cache` looks up its keys."""
    dicts = (r for r in reversed(gc.get_referents(cache)) if type(r) is dict)
    return next((found for found in dicts if found is not vars(cache)), {})


def _cache_entries(cache: object) -> list[Iterator[object]]:
    """An `lru_cache`'s results and keys. A bounded one refers to them itself, oldest first."""
    store = cache_store(cache)
    if _cache_info(cache).maxsize is None:
        return [reversed(store.values()), reversed(store)]
    referents = takewhile(lambda referent: referent is not store, gc.get_referents(cache))
    wrapped = vars(cache).get("__wrapped__")
    entries = [entry for entry in referents if type(entry) is not type and entry is not wrapped]
    return [iter(entries[::-2]), iter(entries[-2::-2])]


def _function_tables(function: types.FunctionType) -> Iterator[Table]:
    code = function.__code__
    is_users, scope = is_user_file(code.co_filename), scope_of(code)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variable = Variable(name, f" in the closure of {scope}", is_users)
            yield (lambda key: key), (variable,), (cell.cell_contents,)
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    where = f", a default argument of {scope}"
    yield (lambda name: Variable(name, where, is_users)), defaults, defaults.values()
    # Asking for the dict would give one to each of the libraries' many functions.
    if is_users or function.__closure__:
        yield (attribute, *_columns(dict.items(vars(function))))


def _attribute_descriptors(
    bases: Sequence[type],
) -> tuple[bool, list[tuple[str, Callable[[object], object]]]]:
    has_dict, slots = False, []
    for base in bases:
        namespace = namespace_of(base)
        getter = namespace.get("__dict__")
        has_dict |= type(getter) is types.GetSetDescriptorType or _is_member(getter)
        if "__slots__" in namespace or base is functools.partial:
            slots += [
                (name, member.__get__)
                for name, member in list(namespace.items())
                if _is_member(member) and not name.startswith("__")
            ]
    return has_dict, slots


def _size_of_text(buffer: object) -> int:
    """A StringIO gathers its pieces until it is read or moved in, and then has 4 bytes a letter."""
    length, capacity = read_words(id(buffer) + (BODY + 2) * WORD, 2) or (0, 0)
    return object.__sizeof__(buffer) + max(length, 4 * capacity)


def _is_member(descriptor: object) -> bool:
    return type(descriptor) is types.MemberDescriptorType


def _has_hidden_referents(cls: type) -> bool:
    """Whether `cls` is written in C, or hides its dict, so that only the collector can open it."""
    namespace = namespace_of(cls)
    if cls is OrderedDict or cls is LRU_CACHE or "__slots__" in namespace:
        return False
    getter = namespace.get("__dict__")
    if getter is not None and type(getter) is not types.GetSetDescriptorType:
        return True
    flags = _flags_of(cls)
    in_c = type(namespace.get("__new__")) is types.BuiltinFunctionType or flags & _IMMUTABLE
    return bool(in_c and flags & _HAS_GC)
