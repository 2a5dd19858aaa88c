"""An object's children, each with a name that leads back to it."""

import enum
import types
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from stormlog._census.layouts import (
    ANY_ITEM,
    Kind,
    Layouts,
    Step,
    Table,
    Variable,
    attribute,
    globals_of,
    item,
    unnamed,
)
from stormlog._model.inspectors import Column, Outline
from stormlog._model.redaction.names import is_wordlike
from stormlog._model.redaction.values import HIDDEN, is_given, is_name

THROUGH = ", through "
_LONGEST_HEADING = 60
_AS_UNDERSCORES = str.maketrans("-./", "___")
_MOST_PARTS_OF_A_KEY = 64


class Named(NamedTuple):
    """One of the job's objects. Its name is `path` and then `scope`, such as " in main()"."""

    path: str
    scope: str
    value: object
    parent: "Named | None" = None
    # If it is a column of a table, `value` may hold other columns too.
    column: Column | None = None

    @property
    def name(self) -> str:
        return self.path + self.scope

    def child(self, step: Step, value: object, column: Column | None = None) -> "Named":
        if isinstance(step, Variable):
            return Named(step.name, f"{step.scope}{THROUGH}{self.name}", value, self)
        return Named(self.path + step, self.scope, value, self, column)


def outline_of(named: Named, layouts: Layouts) -> Outline:
    """What its inspector says, if it is an array or a table."""
    if column := named.column:
        return Outline(shape=(column.length,), dtype=column.dtype, items=column.items)
    layout = layouts.of(named.value)
    if not (layout.read and (inspector := layout.inspector)):
        return Outline()
    if outline := layouts.faults.ask(inspector, Outline, inspector.outline, named.value):
        return outline
    buffers = layout.contents(named.value).buffers
    shape = layouts.faults.ask(inspector, tuple, inspector.shape, named.value)
    return Outline(shape=shape, dtype=buffers[0].dtype if buffers else None)


class Members:
    """Its attributes and variables, and then its items, which are named only on demand."""

    def __init__(self, holder: Named, layouts: Layouts) -> None:
        self.holder, self._layout = holder, layouts.of(holder.value)
        self.named: list[Named] = []
        # By their places in `named`, the attributes whose names are not shown.
        self.hidden: dict[int, str] = {}
        self.items: Sequence[object] = ()
        # Those of a dict or a table.
        self.keys: Sequence[object] | None = None
        self.columns: Sequence[Column] = ()
        # What it refers to by no name. A census leaves such steps out of the names that it gives.
        self.unnamed: list[object] = []
        self.is_indexed = False
        self._anonymous: Counter[str] = Counter()
        if holder.column or self._layout.kind is Kind.MEASURED:
            self._open_array(outline_of(holder, layouts))
        elif issubclass(self._layout.cls, types.ModuleType):
            names = globals_of(holder.value).copy()
            public = [name for name in names if type(name) is str and name[:2] != "__"]
            self._add((attribute, public, map(names.get, public)))
        elif self._layout.kind is not Kind.SKIPPED:
            for table in self._layout.tables(holder.value):
                self._add(table)
        if not self._layout.container:
            known = {id(each.value) for each in self.named}
            for value in (each for each in self.unnamed if id(each) not in known):
                if (layout := layouts.of(value)).kind not in (Kind.SKIPPED, Kind.CLASS):
                    self.named.append(holder.child(self._numbered(layout.name), value))

    def _open_array(self, outline: Outline) -> None:
        self.items, self.is_indexed = list(outline.items), len(outline.shape or ()) == 1
        if outline.columns:
            self.columns, self.is_indexed = outline.columns, False
            self.keys = [column.key for column in self.columns]
            self.items = [column.value for column in self.columns]
        for name, column in outline.attributes.items():
            self.named.append(self.holder.child(attribute(name), column.value, column))
        if self.holder.column:
            return
        if (referents := self._layout.contents(self.holder.value).referents) is not None:
            self._add((attribute, referents, referents.values()))
        else:
            for table in self._layout.tables(self.holder.value, with_items=False):
                self._add(table)

    def _add(self, table: Table) -> None:
        spell, keys, values = table
        if spell is item:
            # An `lru_cache` lists its keys after its results.
            self.items = list(values)[: self._layout.length(self.holder.value)]
            self.keys = list(keys) if self._layout.container is dict else None
            self.is_indexed = self._layout.container not in (None, dict, set, frozenset)
        elif spell is unnamed:
            self.unnamed += values
        else:
            for key, value in zip(keys, values, strict=False):
                step = spell(key)
                if step in ("", f".{HIDDEN}"):
                    step = self._numbered(HIDDEN.strip("<>"))
                    if type(key) is str:
                        self.hidden[len(self.named)] = key
                # An instance's class is no part of it.
                if not (isinstance(step, Variable) and value is self._layout.cls):
                    self.named.append(self.holder.child(step, value))

    def _numbered(self, word: str) -> str:
        self._anonymous[word] += 1
        return f".<{word}>" if (count := self._anonymous[word]) == 1 else f".<{word} {count}>"

    def item(self, position: int, step: str | None = None) -> Named:
        column = self.columns[position] if self.columns else None
        return self.holder.child(step or self._step(position), self.items[position], column)

    def _step(self, position: int) -> str:
        if self.is_indexed:
            return f"[{position}]"
        key: Any = self.keys[position] if self.keys else None
        is_chosen = bool(self.columns) and not self.columns[position].key_is_data
        step = f"[{key!r}]" if is_chosen and _is_heading(key) else str(item(key))
        # A table may have two columns of one name.
        is_taken = bool(self.columns) and self.position_of(key) != position
        return f"[#{position}]" if step == ANY_ITEM or is_taken else step

    def position_of(self, key: object) -> int | None:
        """Only strings and integers are compared, since any other key may have the user's code."""
        if type(key) is int and self.is_indexed:
            return key % len(self.items) if -len(self.items) <= key < len(self.items) else None
        if type(key) is not str and type(key) is not int:
            return None
        keys = enumerate(self.keys or ())
        return next((at for at, other in keys if type(other) is type(key) and other == key), None)

    def identity(self, position: int) -> int | None:
        """The same in the next look, even if the item has moved. None if it cannot be followed."""
        if self.is_indexed or (self.columns and self.columns[position].key is None):
            return position
        return fingerprint((self.keys or self.items)[position])


def fingerprint(key: object) -> int | None:
    """A number for a key's value, if that can be read without the job's code.

    An address will not do: an equal key has another, and a new key may get that of an old one.
    """
    parts: list[object] = []
    waiting: list[Any] = [key]
    while waiting:
        cls = type(each := waiting.pop())
        if issubclass(cls, str):
            parts += "str", str.__hash__(each)
        elif issubclass(cls, bytes):
            parts += "bytes", bytes.__hash__(each)
        elif issubclass(cls, int):
            # As text, since -1 and -2 have one hash.
            parts.append(int.__format__(each, "x"))
        elif issubclass(cls, float):
            parts.append(float.hex(each))
        elif each is None or issubclass(cls, enum.Enum):
            # These stay for good.
            parts += "constant", id(each)
        elif issubclass(cls, tuple) and len(parts) + tuple.__len__(each) <= _MOST_PARTS_OF_A_KEY:
            parts += "tuple", tuple.__len__(each)
            waiting += tuple.__iter__(each)
        else:
            return None
    return hash(tuple(parts))


def _is_heading(key: object) -> bool:
    """Like an attribute's name, it was chosen by a programmer, though it is read from a file."""
    if type(key) is not str or len(key) > _LONGEST_HEADING or is_given(key):
        return False
    return all(
        is_name(word) and is_wordlike(word.translate(_AS_UNDERSCORES)) for word in key.split(" ")
    )
