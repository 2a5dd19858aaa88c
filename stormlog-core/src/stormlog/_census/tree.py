"""What a walk found: a tree of names, with what each holds."""

import heapq
from array import array
from collections.abc import Callable
from itertools import islice
from typing import Any

import attrs

from stormlog._census.layouts import Kind, Layout, Step, module_of
from stormlog._model.inspectors import Role
from stormlog._model.records import HOST, Location

# Figures by (device, field). "bytes" is all that was measured; the rest are named as in Holder.
Tally = dict[tuple[str, str], float]

TOP = 0

# For ranking only: roughly what a framework allocates for an object beside its data.
_NATIVE_OVERHEAD = 512
_LEAST_KEPT_BYTES = 16 * 1024
_MOST_KEPT = 2000
_DEEPEST = 24


def weight(tally: Tally, device: str) -> float:
    total = tally.get((device, "bytes"), 0)
    if device == HOST:
        natives = ("arrays", "graph_nodes", "opaque_objects")
        total += _NATIVE_OVERHEAD * sum(tally.get((HOST, field), 0) for field in natives)
    return total


def add(total: Tally, tally: Tally, factor: float = 1) -> Tally:
    for key, value in tally.items():
        total[key] = total.get(key, 0) + value * factor
    return total


@attrs.define(kw_only=True)
class Notes:
    """What only a few nodes have."""

    item_type: str | None = None
    most_items: int | None = None
    opaque_type: str | None = None
    # The package of one of the arrays in it.
    array_package: str | None = None
    native: str | None = None
    # The ids of an object that each new item refers to, and of its type: the class of garbage or
    # of threads, or the code of tasks.
    shared: tuple[int, int] | None = None
    waits_at: Location | None = None
    # The module of its newest item's class.
    item_module: str | None = None
    resetter: str | None = None
    # How long it was at the census before, which did not measure it.
    earlier_items: int | None = None
    # The order of the autograd node that this very array keeps.
    graph_order: int | None = None


@attrs.define(kw_only=True, eq=False)
class Node:
    """A name that holds enough to matter. It refers to none of the job's objects."""

    parent: "Node | None"
    step: Step
    identity: int
    type: str
    is_array: bool
    items: int | None
    # With everything below it.
    tally: Tally
    notes: Notes
    # A limit kept the walk from measuring all of it, or all of something below it.
    is_partial: bool
    # If the limit met this very node: what an item adds, as far as that was measured.
    per_item: Tally | None

    @property
    def path(self) -> list["Node"]:
        return [*self.parent.path, self] if self.parent else []


class Tree:
    """Columns rather than objects, since most of its nodes never matter."""

    def __init__(self, layout_of: Callable[[object], Layout]) -> None:
        self._layout_of = layout_of
        self.parents = array("i", [TOP])
        self.objects: list[object] = [None]
        self.layouts: list[Layout | None] = [None]
        self.python_bytes = array("q", [0])
        self.lengths = array("q", [-1])
        self.roles: list[Role | None] = [None]
        # The variable from which each node descends.
        self.origins = array("i", [TOP])
        # A step is spelled only if it is kept.
        self._spellers: list[Callable[[Any], Step]] = [str]
        self._keys: list[object] = [""]
        self.tallies: dict[int, Tally] = {}
        self.notes: dict[int, Notes] = {}
        # The nodes that were not measured to the end, each with what an item adds.
        self.unfinished: dict[int, Tally] = {}

    def grow(
        self, parent: int, spell: Callable[[Any], Step], key: object, obj: object = None
    ) -> int:
        index, layout = len(self.parents), None if obj is None else self._layout_of(obj)
        self.parents.append(parent)
        self.objects.append(obj)
        self.layouts.append(layout)
        self.python_bytes.append(0)
        self.lengths.append(layout.length(obj) if layout else -1)
        role = self.roles[parent]
        # An optimizer's variables are of the same class as the model's.
        self.roles.append(role if role == "optimizer state" else (layout and layout.role) or role)
        self.origins.append(self.origins[parent] or index)
        self._spellers.append(spell)
        self._keys.append(key)
        return index

    def _step(self, node: int) -> Step:
        return self._spellers[node](self._keys[node])

    def path(self, node: int) -> tuple[Step, ...]:
        steps: list[Step] = []
        while node != TOP and len(steps) <= _DEEPEST:
            steps.append(self._step(node))
            node = self.parents[node]
        return tuple(reversed(steps))

    def count(self, node: int, device: str, field: str, amount: float = 1) -> None:
        tally = self.tallies.setdefault(node, {})
        tally[device, field] = tally.get((device, field), 0) + amount

    def note(self, node: int) -> Notes:
        return self.notes.get(node) or self.notes.setdefault(node, Notes())

    def own_tally(self, node: int) -> Tally:
        return add({(HOST, "bytes"): self.python_bytes[node]}, self.tallies.get(node, {}))

    def summary(self) -> dict[int, Node]:
        """The nodes that matter, each after its parent, and with all that lies below it."""
        self._total()
        partial = self._with_ancestors(set(self.unfinished)) if self.unfinished else set()
        kept: dict[int, Node] = {}
        depths = {TOP: -1}
        for node in sorted(self._with_ancestors(self._wanted())):
            parent = self.parents[node]
            depths[node] = depths[parent] + 1
            if depths[node] <= _DEEPEST:
                kept[node] = self._node(node, kept.get(parent), node in partial)
        return kept

    def _total(self) -> None:
        python_bytes, tallies = self.python_bytes, self.tallies
        for node in range(len(self.parents) - 1, TOP, -1):
            parent = self.parents[node]
            python_bytes[parent] += python_bytes[node]
            if node in tallies:
                add(tallies.setdefault(parent, {}), tallies[node])
                if notes := self.notes.get(node):
                    above = self.note(parent)
                    above.opaque_type = notes.opaque_type or above.opaque_type
                    above.array_package = notes.array_package or above.array_package

    def _wanted(self) -> set[int]:
        heavy = {n for n, size in enumerate(self.python_bytes) if size >= _LEAST_KEPT_BYTES}
        sizes = {node: self._size(node) for node in heavy.union(self.tallies)}
        heavy = {node for node, size in sizes.items() if size >= _LEAST_KEPT_BYTES}
        noted = (n for n, notes in self.notes.items() if notes.native or notes.graph_order)
        wanted = set(heapq.nsmallest(_MOST_KEPT, noted))
        # By length too, or a large model's many weights would crowd out a small list that grows.
        wanted.update(heapq.nlargest(_MOST_KEPT, heavy, key=self.lengths.__getitem__))
        wanted.update(heapq.nlargest(_MOST_KEPT, heavy, key=sizes.__getitem__))
        return wanted

    def _with_ancestors(self, nodes: set[int]) -> set[int]:
        closed = {TOP}
        for node in nodes:
            while node not in closed:
                closed.add(node)
                node = self.parents[node]
        return closed

    def _size(self, node: int) -> float:
        tally = self.own_tally(node)
        return max(weight(tally, device) for device, field in tally if field == "bytes")

    def _node(self, node: int, parent: Node | None, is_partial: bool) -> Node:
        obj, layout, length = self.objects[node], self.layouts[node], self.lengths[node]
        notes = self.notes.get(node) or Notes()
        notes.resetter = layout.resetter if layout else None
        if layout and length > 1:
            notes.most_items = layout.most_items(obj)
            for newest in islice(layout.newest_first(obj)[0], 1):
                notes.item_type = self._layout_of(newest).name
                notes.item_module = module_of(type(newest))
        return Node(
            parent=parent,
            step=self._step(node),
            # A list of tasks or threads is made anew for each census.
            identity=hash(self._step(node)) if notes.waits_at else id(obj) * bool(layout),
            type=layout.name if layout else "",
            is_array=bool(layout and layout.kind is Kind.MEASURED),
            items=length if length >= 0 else None,
            tally=self.own_tally(node),
            notes=notes,
            is_partial=is_partial,
            per_item=self.unfinished.get(node),
        )
