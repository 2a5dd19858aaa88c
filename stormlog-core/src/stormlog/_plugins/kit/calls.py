"""Tell what set a call apart from the last one that a framework compiled.

Only text and weak references are kept, and none of the job's code is run.
"""

import enum
import functools
import inspect
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from stormlog._model.redaction.text import without_keys
from stormlog._model.redaction.values import is_value
from stormlog._model.source import is_user_file

_MOST_OBJECTS = 4096
_MOST_ARGUMENTS = 20_000
_MOST_PARTS = 32
_LONGEST_TEXT = 60
_DEEPEST = 6
# When several things differ, the first of these is blamed. A static length follows a shape.
_CAUSES = ("shape", "dtype", "python_scalar", "static_argument", "new_function")

# By name, the cause that a change would be and the value as text. An array is the cause "shape"
# and a text such as "f32[20,32]".
Arguments = dict[str, tuple[str, str]]


class Definition(NamedTuple):
    """Where a compiled function was written."""

    name: str
    file: str | None = None
    line: int | None = None

    @classmethod
    def of(cls, function: object, method: str = "call") -> "Definition":
        """Of what `function` finally calls. A model's `__call__` runs the user's `method`."""
        for _ in range(32):
            if type(function) is MethodType:
                function = function.__func__
            elif issubclass(type(function), functools.partial):
                function = object.__getattribute__(function, "func")
            elif (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None:
                function = inner
            else:
                break
        name = function.__name__ if type(function) is FunctionType else type(function).__name__
        methods = (inspect.getattr_static(function, name, None) for name in (method, "__call__"))
        for candidate in (function, *methods):
            if type(candidate) is FunctionType:
                return cls(name, candidate.__code__.co_filename, candidate.__code__.co_firstlineno)
        return cls(name)

    @property
    def defined_at(self) -> str | None:
        return self.file and f"{self.file}:{self.line}"

    @property
    def is_library(self) -> bool:
        return not (self.file and is_user_file(self.file))


class CallHistory:
    NEW_SESSION_ADVICE = (
        "A sweep has to trace each of its models. If they are all alike, build one and reset its"
        " weights for each round."
    )

    def __init__(self) -> None:
        self._numbers: OrderedDict[int, tuple[weakref.ref[Any], int]] = OrderedDict()
        self._next_number = itertools.count(1)
        self._definitions: OrderedDict[Hashable, None] = OrderedDict()
        self._hashes: OrderedDict[int, None] = OrderedDict()
        self._hidden: OrderedDict[int, int] = OrderedDict()
        self._last: OrderedDict[Hashable, Arguments] = OrderedDict()
        self._sessions: OrderedDict[Hashable, weakref.ref[Any]] = OrderedDict()
        self._argument_count = 0

    def compare(
        self, definition: Hashable, function: object, arguments: Arguments, session: object = None
    ) -> tuple[str | None, str | None]:
        """The cause and a detail. A definition's first compilation has neither.

        `function` is the object that the framework caches by, or None if that is not known.
        A new function is no mistake in a new `session`.
        """
        is_new_session = self.is_new_session(definition, session)
        owner = function.__self__ if type(function) is MethodType else function
        met_before = self._number_of(owner) is not None
        key = definition, self._identity(function)
        last = self._last.pop(key, None)
        self._remember(key, arguments, last)
        known = definition in self._definitions
        _put(self._definitions, definition, None)
        repeated = not self._is_new((key, *arguments.items()))
        if last is not None:
            return ("other", None) if repeated else self._difference(key, last, arguments)
        if known and function is not None and not met_before:
            return "new_session" if is_new_session else "new_function", None
        return None, None

    def is_new_session(self, key: Hashable, session: object) -> bool:
        """`session` is an object that the framework replaces when the job clears its state."""
        if session is None:
            return False
        last = self._sessions.get(key)
        _put(self._sessions, key, weakref.ref(session))
        return last is not None and last() is not session

    def _difference(self, key: Hashable, last: Arguments, now: Arguments) -> tuple[str, str | None]:
        # A bucket that comes round again differs too, but a value never seen is more to blame.
        changes: dict[tuple[bool, int], list[str]] = {}
        for name in {**now, **last}:
            before, after = last.get(name), now.get(name)
            if before == after:
                continue
            cause = (after or last[name])[0]
            old, new = (side[1] if side else "absent" for side in (before, after))
            if cause == "shape" and old.partition("[")[2] == new.partition("[")[2]:
                cause = "dtype"
            self._is_new((key, name, old))
            rank = not self._is_new((key, name, new)), _CAUSES.index(cause)
            changes.setdefault(rank, []).append(f"{without_keys(name)}: {old} -> {new}")
        if not changes:
            return "other", None
        (_, index), found = min(changes.items())
        more = f", and {len(found) - 2:,} more" if len(found) > 2 else ""
        return _CAUSES[index], ", ".join(found[:2]) + more

    def _is_new(self, value: Hashable) -> bool:
        digest = hash(value)
        new = digest not in self._hashes
        _put(self._hashes, digest, None)
        return new

    def _remember(self, key: Hashable, arguments: Arguments, replaced: Arguments | None) -> None:
        self._argument_count += len(arguments) + 1 - (0 if replaced is None else len(replaced) + 1)
        while self._last and self._argument_count > _MOST_ARGUMENTS:
            self._argument_count -= len(self._last.popitem(last=False)[1]) + 1
        self._last[key] = arguments

    def static(self, name: str, value: object, depth: int = 0) -> Arguments:
        """A Python value that is baked into the program, taken apart so that a part is named."""
        parts = _parts(value) if depth < _DEEPEST else None
        if parts is None:
            return {name: ("static_argument", self._text(value))}
        arguments: Arguments = {}
        for suffix, part in itertools.islice(parts.items(), _MOST_PARTS):
            arguments |= self.static(name + suffix, part, depth + 1)
        return arguments

    def _text(self, value: Any) -> str:
        kind = type(value)
        if _is_plain(value) or (kind is tuple and all(map(_is_plain, value))):
            text = self._plain_text(value)
            # Values that differ only past the cut must still differ.
            cut = f"{text[:_LONGEST_TEXT]}... ({hash(text) & 0xFFFF:04x})"
            return text if len(text) <= _LONGEST_TEXT else cut
        if issubclass(kind, enum.Enum):
            return f"{kind.__name__}.{inspect.getattr_static(value, '_name_')}"
        if kind.__module__ in ("numpy", "numpy.dtypes") and getattr(value, "shape", None) == ():
            text = str(value)
            return text if is_value(text) else self._numbered(kind, text)
        return f"{kind.__name__} #{self._identity(value)}"

    def _plain_text(self, value: Any) -> str:
        kind = type(value)
        if kind is tuple:
            return f"({', '.join(map(self._plain_text, value))}{',' * (len(value) == 1)})"
        if kind in (str, bytes, int) and value and not _is_harmless(value):
            return self._numbered(kind, value)
        return repr(value)

    def _numbered(self, kind: type, value: Hashable) -> str:
        """A value that may be a secret is told from others by a number, as an object is."""
        digest = hash(value)
        number = self._hidden.get(digest) or next(self._next_number)
        _put(self._hidden, digest, number)
        return f"{kind.__name__} #{number}"

    def _number_of(self, value: object) -> int | None:
        reference, number = self._numbers.get(id(value), (None, None))
        return number if reference is not None and reference() is value else None

    def _identity(self, value: object) -> str:
        """Unlike `id`, it is not handed on to the next lambda that the loop makes."""
        if type(value) is MethodType:
            return f"{self._identity(value.__self__)}.{self._identity(value.__func__)}"
        number = self._number_of(value) or next(self._next_number)
        try:
            _put(self._numbers, id(value), (weakref.ref(value), number))
        except TypeError:
            return f"{id(value):x}"
        return str(number)


def _put(recent: OrderedDict[Any, Any], key: Hashable, value: object) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MOST_OBJECTS:
        recent.popitem(last=False)


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= 256  # the repr of a huge one raises
    return any(type(value) is kind for kind in (type(None), bool, float, complex, str, bytes))


def _is_harmless(value: str | bytes | int) -> bool:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return is_value(text)


def _parts(value: Any) -> dict[str, object] | None:
    kind = type(value)
    if issubclass(kind, tuple):
        items = list(itertools.islice(tuple.__iter__(value), _MOST_PARTS))
        if fields := inspect.getattr_static(kind, "_fields", None):
            return {f".{field}": item for field, item in zip(fields, items, strict=False)}
        if kind is tuple and all(map(_is_plain, value)):
            return None
        return {f"[{index}]": item for index, item in enumerate(items)}
    if kind is list:
        return _parts(tuple(value)) or {"": tuple(value)}
    if kind is dict:
        return {
            f"[{key!r}]" if _is_plain(key) else f"[key {index}]": part
            for index, (key, part) in enumerate(list(value.items()))
        }
    if fields := inspect.getattr_static(kind, "__dataclass_fields__", None):
        parts = {f".{field}": inspect.getattr_static(value, field, None) for field in fields}
        # A slot's value cannot be seen this way, only its descriptor.
        return None if any(type(part) is MemberDescriptorType for part in parts.values()) else parts
    return None
