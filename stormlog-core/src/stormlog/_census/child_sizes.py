"""Measure each child of a holder, with what they share counted once."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stormlog._census.layouts import Kind, Layouts, unnamed
from stormlog._census.members import Members, Named, fingerprint
from stormlog._census.roots import Roots
from stormlog._census.tree import TOP, Tally, add
from stormlog._census.walk import Walk
from stormlog._model.inspectors import Column
from stormlog._model.records import HOST

# Up to so many children are walked side by side, so that what they share goes to the nearest.
_MOST_SIDE_BY_SIDE = 256
_BYTES = HOST, "bytes"


class Children:
    """Those of one object, or the several objects that one name stands for."""

    def __init__(self, name: str, found: Sequence[Named], layouts: Layouts) -> None:
        self.holder = found[0] if len(found) == 1 else None
        self.name = self.holder.name if self.holder else name
        self._members = Members(self.holder, layouts) if self.holder else None
        self.named = self._members.named if self._members else found
        self.values = [each.value for each in self.named]
        self.columns = {at: each.column for at, each in enumerate(self.named) if each.column}
        if self._members:
            self.columns.update(enumerate(self._members.columns, len(self.named)))
            self.values += self._members.items
        # The objects that lead to the holder are no part of it, though it may refer back to them.
        self.above: dict[int, str] = {}
        for link in (each.parent for each in found):
            while link and id(link.value) not in self.above:
                self.above[id(link.value)], link = link.name, link.parent
        if self.holder:
            self.above[id(self.holder.value)] = self.name

    def child(self, index: int) -> Named:
        if self._members and index >= len(self.named):
            return self._members.item(index - len(self.named))
        return self.named[index]

    def identity(self, index: int) -> int | None:
        """None if it cannot be told from the others in the next look."""
        if self._members and index >= len(self.named):
            return self._members.identity(index - len(self.named))
        if self._members and index in self._members.hidden:
            return hash(("attribute", fingerprint(self._members.hidden[index])))
        name = self.named[index].name
        # In `cache[*].data`, a position may come to stand for another key.
        return None if name.count("[#") > self.name.count("[#") else hash(name)


class _Stop:
    """In a walk's `seen` it stands for a variable's id, and notes when the walk asks for that."""

    def __init__(self, key: int, reached: dict[int, None]) -> None:
        self._key, self._reached = key, reached

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if is_same := other == self._key:
            self._reached[self._key] = None
        return is_same


class Measure:
    """One walk over the children and then the holder. It counts nothing that it has seen.

    Those of `variables` that lie below the children are measured last and apart, or the first
    child that knows its application would be credited with all of that.
    """

    def __init__(
        self, walk: Walk, children: Children, ranked: Iterable[int], variables: Mapping[int, Named]
    ) -> None:
        self._walk, self._children = walk, children
        # By node, the variables that it leads to.
        self.variables: dict[int, Named] = {}
        self._reached: dict[int, None] = {}
        self._fence_off(variables)
        # The node of each child that is measured by itself.
        self.nodes = {index: self._node() for index in ranked}
        # By the name of their type, the node of the others and their number.
        self.groups: list[tuple[str, int, int]] = []
        self._pools: dict[int, int] = {}
        self._measure_children()
        self._own = self._node()
        by_children = self._reached.copy()
        self._measure_holder()
        if children.holder and children.holder.column and children.holder.column.own_bytes:
            # The others are in other columns of its block.
            self._reached.clear()
            self._reached.update(by_children)
        walk.finish_graphs()
        self._measure_variables(variables)
        tree = walk.tree
        tree.summary()
        self.unfinished = {tree.origins[node] for node in tree.unfinished}
        self._share_out()
        # If the walk has met anything of ours, this would be part of a cycle that kept the job's.
        tree.objects.clear()

    def _node(self) -> int:
        return self._walk.tree.grow(TOP, str, "")

    def _meet(self, value: object, node: int) -> None:
        self._walk.meet((unnamed, [0], [value]), node)

    def _fence_off(self, variables: Mapping[int, Named]) -> None:
        seen: set[Any] = self._walk.seen
        seen.update(self._children.above)
        for key in variables.keys() - seen - set(map(id, self._children.values)):
            kind = self._walk.layouts.of(variables[key].value).kind
            if kind is Kind.CLASS:
                seen.add(key)
            elif kind in (Kind.OBJECT, Kind.FUNCTION):
                seen.add(_Stop(key, self._reached))

    def _measure_variables(self, variables: Mapping[int, Named]) -> None:
        while keys := list(self._reached):
            self._walk.seen.difference_update(keys)
            self._reached.clear()
            for key in keys:
                self.variables[node := self._node()] = variables[key]
                self._meet(variables[key].value, node)
            self._walk.finish()
            self._walk.finish_graphs()

    def _measure_children(self) -> None:
        walk, values, columns = self._walk, self._children.values, self._children.columns
        is_short = len(values) <= _MOST_SIDE_BY_SIDE
        # While we refer to them too, the walk remembers them, and does not count them twice.
        held = {index: list(column.items) for index, column in columns.items()}
        for index, node in self.nodes.items():
            if index in columns:
                walk.absorb(held[index].copy(), node)
                if columns[index].own_bytes is not None:
                    continue
            if is_short or index < min(len(self._children.named), _MOST_SIDE_BY_SIDE):
                self._meet(values[index], node)
        walk.finish()
        for index, node in () if is_short else self.nodes.items():
            if index not in columns or columns[index].own_bytes is None:
                walk.absorb([values[index]], node)
        by_type: dict[int, list[object]] = defaultdict(list)
        others = [value for index, value in enumerate(values) if index not in self.nodes]
        deque(map(list.append, map(by_type.__getitem__, map(id, map(type, others))), others), 0)
        for group in by_type.values():
            self.groups.append((walk.layouts.of(group[0]).name, node := self._node(), len(group)))
            walk.absorb(group, node)

    def _portions(self) -> Iterator[tuple[Column, int]]:
        """The columns that lie in a block with others, and the node of each."""
        children = self._children
        pairs = [(column, self.nodes.get(index)) for index, column in children.columns.items()]
        if children.holder and children.holder.column:
            pairs.append((children.holder.column, self._own))
        return ((column, node) for column, node in pairs if node and column.own_bytes is not None)

    def _measure_holder(self) -> None:
        walk, holder = self._walk, self._children.holder
        if holder:
            walk.seen.discard(id(holder.value))
        for column, _ in self._portions():
            if id(column.value) not in self._pools:
                self._pools[id(column.value)] = pool = self._node()
                walk.absorb([column.value], pool)
        if holder:
            self._meet(holder.value, self._own)
        walk.finish()

    def _share_out(self) -> None:
        tree, holder = self._walk.tree, self._children.holder
        left = {key: size_of(self.tally(pool)) for key, pool in self._pools.items()}
        for column, node in self._portions():
            portion = min(column.own_bytes or 0, left[id(column.value)])
            left[id(column.value)] -= portion
            tree.python_bytes[node] += portion
        self.total = self.tally(TOP)
        if holder and holder.column:
            # The rest of its block is other columns.
            self.total = {_BYTES: size_of(self.total) - sum(left.values())}
        elif holder and left:
            # What no column shows of a block is pinned, as by a few rows of a larger table.
            shown = min(field_of(self.total, "array_bytes"), field_of(self.total, "visible_bytes"))
            self.total[HOST, "visible_bytes"] = max(shown - sum(left.values()), 0)

    def tally(self, node: int) -> Tally:
        return self._walk.tree.own_tally(node)


def field_of(tally: Tally, name: str) -> int:
    """Over all devices."""
    return round(sum(amount for (_, field), amount in tally.items() if field == name))


def size_of(tally: Tally) -> int:
    return field_of(tally, "bytes")


def measured_alone(walk: Walk, roots: Roots, children: Children) -> Measure | None:
    """Measure it again after all else, which leaves what nothing else keeps."""
    holder = children.holder
    if holder is None or holder.column:
        return None
    walk.seen.add(id(holder.value))
    for group in (roots.of_the_user, roots.of_library_frames):
        walk.start_at(group())
        walk.finish()
    walk.finish_graphs()
    before = sum(walk.tree.python_bytes) + sum(map(size_of, walk.tree.tallies.values()))
    is_short = len(children.values) <= _MOST_SIDE_BY_SIDE or children.columns
    measure = Measure(walk, children, range(len(children.values)) if is_short else (), {})
    add(measure.total, {_BYTES: before}, -1)
    return None if measure.unfinished else measure
