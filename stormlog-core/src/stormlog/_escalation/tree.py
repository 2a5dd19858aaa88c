"""What a walk found: a tree of names, with what each holds."""

import heapq
import weakref
from array import array
from collections.abc import Iterator

import attrs

from stormlog._escalation.layouts import Kind, Layout, Step
from stormlog._inspectors import Role
from stormlog._records import HOST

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
class Extent:
    """For a node too large to measure in full: its size in items, and what one item adds."""

    units: int
    per_unit: Tally


@attrs.define(kw_only=True)
class Notes:
    """What only a few nodes have."""

    item_type: str | None = None
    most_items: int | None = None
    opaque_type: str | None = None
    native: str | None = None
    extent: Extent | None = None
    garbage: bool = False
    # The user's class of which there are most instances in that garbage.
    garbage_class: weakref.ref[type] | None = None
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

    @property
    def path(self) -> list["Node"]:
        return [*self.parent.path, self] if self.parent else []


class Tree:
    """Columns rather than objects, since many new objects would set off the job's collector."""

    def __init__(self) -> None:
        self.parents = array("i", [TOP])
        self.identities = array("Q", [0])
        self.python_bytes = array("q", [0])
        self.lengths = array("q", [-1])
        self.steps: list[Step] = [""]
        self.layouts: list[Layout | None] = [None]
        self.roles: list[Role | None] = [None]
        # The variable from which each node descends.
        self.origins = array("i", [TOP])
        self.tallies: dict[int, Tally] = {}
        self.notes: dict[int, Notes] = {}

    def grow(self, parent: int, step: Step, identity: int, layout: Layout | None) -> int:
        index = len(self.steps)
        self.parents.append(parent)
        self.identities.append(identity)
        self.python_bytes.append(0)
        self.lengths.append(-1)
        self.steps.append(step)
        self.layouts.append(layout)
        role = self.roles[parent]
        # An optimizer's variables are of the same class as the model's.
        self.roles.append(role if role == "optimizer state" else (layout and layout.role) or role)
        self.origins.append(self.origins[parent] or index)
        return index

    def path(self, node: int) -> tuple[Step, ...]:
        steps: list[Step] = []
        while node != TOP and len(steps) <= _DEEPEST:
            steps.append(self.steps[node])
            node = self.parents[node]
        return tuple(reversed(steps))

    def count(self, node: int, device: str, field: str, amount: float = 1) -> None:
        tally = self.tallies.setdefault(node, {})
        tally[device, field] = tally.get((device, field), 0) + amount

    def note(self, node: int) -> Notes:
        return self.notes.get(node) or self.notes.setdefault(node, Notes())

    def own_tally(self, node: int) -> Tally:
        return add({(HOST, "bytes"): self.python_bytes[node]}, self.tallies.get(node, {}))

    def total(self) -> Iterator[None]:
        """Add each node's figures to its ancestors'. It yields now and then, to let the job run."""
        parents, python_bytes, tallies, notes = (
            self.parents,
            self.python_bytes,
            self.tallies,
            self.notes,
        )
        for node in range(len(parents) - 1, TOP, -1):
            parent = parents[node]
            python_bytes[parent] += python_bytes[node]
            if node in tallies:
                add(tallies.setdefault(parent, {}), tallies[node])
                if node in notes and notes[node].opaque_type:
                    self.note(parent).opaque_type = notes[node].opaque_type
            if not node % 1024:
                yield

    def pruned(self) -> list[Node]:
        """The nodes that matter, each after its parent. Call `total` first."""
        heavy = {n for n, size in enumerate(self.python_bytes) if size >= _LEAST_KEPT_BYTES}
        sizes = {node: self._size(node) for node in heavy.union(self.tallies)}
        heavy = {node for node, size in sizes.items() if size >= _LEAST_KEPT_BYTES}
        wanted = {n for n, notes in self.notes.items() if notes.native or notes.graph_order}
        wanted = set(heapq.nsmallest(_MOST_KEPT, wanted))
        # By length too, or a large model's many weights would crowd out a small list that grows.
        wanted.update(heapq.nlargest(_MOST_KEPT, heavy, key=self.lengths.__getitem__))
        wanted.update(heapq.nlargest(_MOST_KEPT, heavy, key=sizes.__getitem__))
        closed = {TOP}
        for node in wanted:
            while node not in closed:
                closed.add(node)
                node = self.parents[node]
        kept: dict[int, Node] = {}
        depths = {TOP: -1}
        for node in sorted(closed):
            parent = self.parents[node]
            depths[node] = depths[parent] + 1
            if depths[node] <= _DEEPEST:
                kept[node] = self._node(node, kept.get(parent))
        return list(kept.values())

    def _size(self, node: int) -> float:
        tally = self.own_tally(node)
        return max(weight(tally, device) for device, field in tally if field == "bytes")

    def _node(self, node: int, parent: Node | None) -> Node:
        layout = self.layouts[node]
        return Node(
            parent=parent,
            step=self.steps[node],
            identity=self.identities[node],
            type=layout.name if layout else "",
            is_array=bool(layout and layout.kind is Kind.MEASURED),
            items=self.lengths[node] if self.lengths[node] >= 0 else None,
            tally=self.own_tally(node),
            notes=self.notes.get(node) or Notes(),
        )
