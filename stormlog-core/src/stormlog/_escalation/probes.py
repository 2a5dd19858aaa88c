"""Find a holder again, and make a quick test of whether it has just grown."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from stormlog._escalation import frames, loose
from stormlog._escalation.census import GARBAGE, UNNAMED
from stormlog._escalation.compare import Comparison
from stormlog._escalation.layouts import Kind, Layout, Step, Table, Variable, namespace_of
from stormlog._escalation.naming import Group
from stormlog._escalation.roots import Roots
from stormlog._escalation.tree import Node
from stormlog._inspectors import Inspector

_MOST_ITEMS = 4096
_WATCHED_ITEMS = 16


class Probe:
    """Holds `anchor` only for as long as the job does."""

    def __init__(self, anchor: object, read: Callable[[Any], Hashable]) -> None:
        self._anchor, self._read = [anchor], read
        self._value: Any = None
        # A list with nothing but our reference counts this much.
        self._ours = sys.getrefcount([[]][0]) + 1

    def has_grown(self) -> bool:
        """A length must have risen. Any other reading need only have changed."""
        if not self._anchor or sys.getrefcount(self._anchor[0]) <= self._ours:
            self.close()
            return False
        try:
            value = self._read(self._anchor[0])
        except (NameError, ValueError, LookupError, RuntimeError):
            return False
        before, self._value = self._value, value
        if before is None:
            return False
        return bool(value > before if type(value) is int else value != before)

    def close(self) -> None:
        self._anchor.clear()


class ProbeMaker:
    def __init__(
        self, comparison: Comparison, inspectors: Sequence[Inspector], generations: Sequence[int]
    ) -> None:
        self._comparison, self._roots, self._generations = comparison, Roots(), generations
        self._layout_of = functools.partial(_layout, {}, inspectors, self._roots.user_modules)

    def probe(self, group: Group) -> Probe | None:
        node = group.node
        if reference := node.notes.garbage_class:
            # Each instance refers to its class, so that count rises on the line that makes one.
            return Probe(cls, sys.getrefcount) if (cls := reference()) else None
        path = node.path
        if path[0].step in (GARBAGE, UNNAMED):
            return None
        objects = self._resolve(path)
        if len(objects) > len(path) and self._comparison.is_lasting(node):
            layout = self._layout_of(objects[-1])
            gains_items = group.members[0].gained_items > 0
            return Probe(objects[-1], layout.length if gains_items else self._spread(layout))
        # Some name on the way is given a new, larger object each time. Watch the first such.
        index = next((i for i, link in enumerate(path) if not self._comparison.is_lasting(link)), 0)
        if index >= len(objects) or objects[index] is None or not path[index].step:
            return None
        # A state that is rebuilt at each step often gets its old address, and so seems to last.
        start = index
        while start and path[start - 1].step and _is_immutable(type(objects[start])):
            start -= 1
        fetchers = [self._fetcher(objects[i], path[i].step) for i in range(start, index + 1)]
        layout_of = self._layout_of

        def read(obj: object) -> Hashable:
            for fetch in fetchers:
                obj = fetch(obj)
            return _fingerprint(obj, layout_of)

        return Probe(objects[start], read)

    def _resolve(self, path: list[Node]) -> list[object]:
        """The namespace that the path starts in, and then its objects, as far as they exist."""
        roots, first = self._roots, path[0]
        objects: list[object] = []
        if first.step:
            for namespace, table in chain(roots.of_the_user(), roots.of_library_frames()):
                if found := _find(first, [table], by_identity=False):
                    objects = [namespace, *found]
                    break
        else:
            keepers = chain(*loose.keepers(self._generations))
            same = (obj for obj in keepers if id(obj) == first.identity and loose.is_whole(obj))
            objects = next(([None, obj] for obj in same), [])
        for node in path[1:]:
            if not objects or not (found := _find(node, self._tables(objects[-1]))):
                break
            objects += found
        return objects

    def _tables(self, obj: object) -> Iterator[Table]:
        layout = self._layout_of(obj)
        if layout.length(obj) <= _MOST_ITEMS:
            return layout.tables(obj)
        newest = layout.newest(obj, _MOST_ITEMS)
        items = newest + gc.get_referents(*newest[:_WATCHED_ITEMS])
        table: Table = (lambda key: "", range(len(items)), items)
        return chain(layout.tables(obj, with_items=False), [table])

    def _spread(self, layout: Layout) -> Callable[[object], int]:
        """For an object that grows by new attributes, in place, or in each of its items."""
        layout_of = self._layout_of

        def read(obj: object) -> int:
            items = layout.newest(obj, _WATCHED_ITEMS) if layout.length(obj) > 0 else ()
            inside = sum(layout_of(item).length(item) for item in items)
            return layout.size_of(obj) + len(layout.attributes(obj) or ()) + inside

        return read

    def _fetcher(self, anchor: Any, step: Step) -> Callable[[Any], object]:
        if isinstance(step, Variable):
            if type(anchor) is types.FrameType:
                read = frames.reader(anchor, step.name)
                return lambda frame: read()
            if issubclass(type(anchor), dict):
                name = step.name.rpartition(".")[2]
                return lambda namespace: dict.__getitem__(namespace, name)
        layout = self._layout_of(anchor)
        if isinstance(step, str) and step[1:] in (layout.attributes(anchor) or ()):
            return lambda obj: dict.__getitem__(layout.attributes(obj) or {}, step[1:])
        return lambda obj: _by_step(step, layout.tables(obj))[0]


def _layout(
    known: dict[int, Layout], inspectors: Sequence[Inspector], modules: set[str], obj: object
) -> Layout:
    if id(type(obj)) not in known:
        known[id(type(obj))] = Layout(type(obj), inspectors, modules)
    return known[id(type(obj))]


def _is_immutable(cls: type) -> bool:
    """A tuple, or a frozen dataclass such as Flax's TrainState."""
    names = namespace_of(cls)
    return issubclass(cls, tuple) or ("__dataclass_fields__" in names and "__setattr__" in names)


def _find(node: Node, tables: Iterable[Table], *, by_identity: bool = True) -> list[object]:
    listed: list[Table] = [(spell, keys, list(values)) for spell, keys, values in tables]
    if by_identity and not node.is_array:
        for obj in chain.from_iterable(values for _, _, values in listed):
            if id(obj) == node.identity:
                return [obj]
    return _by_step(node.step, listed) if node.step else []


def _by_step(step: Step, tables: Iterable[Table]) -> list[object]:
    for spell, keys, values in tables:
        for key, obj in zip(keys, values, strict=False):
            if spell(key) == step:
                return [obj]
    return []


def _fingerprint(obj: object, layout_of: Callable[[object], Layout]) -> Hashable:
    """`total += loss` keeps the tensor but gives it a new graph, and a string can grow in place."""
    layout = layout_of(obj)
    if layout.kind is Kind.MEASURED and layout.read and layout.inspector:
        if layout.inspector.is_busy():
            raise LookupError("another thread may be freeing a part of it")
        graph = layout.read(obj).graph
        return id(obj), graph is not None and layout.inspector.graph_node(graph).order
    return id(obj), layout.size_of(obj) if layout.kind is Kind.LEAF else None
