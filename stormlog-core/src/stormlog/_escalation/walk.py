"""Walk the job's objects from its names, breadth first, so each is credited to its shortest name.

Walking forward never meets an object that another thread is still building.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, count
from typing import Any

import attrs

from stormlog._escalation.arrays import Arrays
from stormlog._escalation.layouts import ANY_ITEM, Kind, Layout, Step, Table, module_of, unnamed
from stormlog._escalation.roots import Root, Roots
from stormlog._escalation.tree import TOP, Extent, Tree, add
from stormlog._inspectors import Inspector
from stormlog._records import HOST
from stormlog._source import is_user_file

# The items of a longer container get no names of their own.
_MOST_NAMED_ITEMS = 256
_LEAST_LEAF_BYTES = 256
_FIRST_CHUNK, _LARGEST_CHUNK = 32, 1024

_SKIPPED, _LEAF, _MEASURED = Kind.SKIPPED, Kind.LEAF, Kind.MEASURED
_CLASS, _FUNCTION = Kind.CLASS, Kind.FUNCTION


@attrs.frozen(kw_only=True)
class Limits:
    """These bound a walk's time and its scratch memory."""

    objects: int
    per_variable: int
    per_container: int
    # Reading an object writes its reference count, which copies its page in every forked worker.
    # So a long container with no arrays in it is only tasted.
    per_plain_container: int


class Walk:
    """Its methods yield now and then, so that the caller can let the job run."""

    def __init__(
        self,
        roots: Roots,
        inspectors: Sequence[Inspector],
        limits: Limits,
        failed: Callable[[Inspector, Exception], None],
        secure: Callable[[], None],
    ) -> None:
        self.tree = Tree()
        self.arrays = Arrays(self.tree, self.layout_of, failed, secure)
        self.seen = set(map(id, roots.namespaces.values()))
        # A limit kept some objects from being reached.
        self.is_cut = False
        self.enters_libraries = False
        self._user_modules, self._inspectors, self._limits = roots.user_modules, inspectors, limits
        self._layouts: dict[int, Layout] = {}
        # The only references that outlast a turn. The queues hold their keys.
        self._waiting: dict[int, object] = {}
        self._queue: deque[int] = deque()
        self._optimizers: list[int] = []
        self._long: deque[int] = deque()
        self._graphs: list[tuple[int, int]] = []
        self._sizes: dict[int, int] = {}

    def layout_of(self, obj: object) -> Layout:
        cls = type(obj)
        if id(cls) not in self._layouts:
            self._layouts[id(cls)] = Layout(cls, self._inspectors, self._user_modules)
        return self._layouts[id(cls)]

    @property
    def own_objects(self) -> int:
        """Roughly how many of the collector's newest objects this walk has made."""
        return 8 * len(self._layouts) + 2 * (len(self.tree.notes) + len(self.tree.tallies))

    def let_go(self) -> None:
        """Drop whatever the job has dropped since it was queued."""
        waiting = self._waiting
        waiting[TOP] = []
        counts = list(map(sys.getrefcount, waiting.values()))
        ours = counts[-1]
        for node in list(compress(waiting, map(ours.__ge__, counts))):
            del waiting[node]

    def close(self) -> None:
        self._waiting.clear()
        self._layouts.clear()
        # It refers back to this walk, and the job may have switched the collector off.
        del self.arrays

    def start_at(self, roots: Iterable[Root]) -> Iterator[None]:
        for namespace, table in roots:
            self.seen.add(id(namespace))
            self._meet(table, TOP)
            yield

    def add_unnamed(self, objects: Iterable[object], parent: int = TOP) -> None:
        self._meet((unnamed, range(sys.maxsize), objects), parent)

    def finish(self, carriers: Collection[tuple[Step, ...]] = ()) -> Iterator[None]:
        """Visit all that is queued. The arrays at the paths `carriers` claim their graphs first."""
        while self._queue or self._optimizers or self._long:
            if self._queue:
                yield from self.expand()
            elif self._optimizers:
                # Later than models, whose parameters they also refer to.
                self._queue += self._optimizers
                self._optimizers.clear()
            else:
                # Later than short containers, so that a long list is not credited with the weights.
                yield from self._measure_long(self._long.popleft())
        # Oldest first: a loss reaches the graphs that a hidden state carries, but only for a step.
        graphs, self._graphs = self._graphs, []
        graphs.sort(key=lambda g: -g[0] if carriers and self.tree.path(g[1]) in carriers else g[0])
        for _, node in graphs:
            yield from self._count_graph(self._waiting.pop(-node, None), node)

    def expand(self) -> Iterator[None]:
        """Open the queued objects, and all that they lead to but long containers."""
        tree, limits, queue = self.tree, self._limits, self._queue
        while queue:
            node = queue.popleft()
            layout = tree.layouts[node]
            if (obj := self._waiting.pop(node, None)) is None or layout is None:
                continue
            origin = tree.origins[node]
            size = self._sizes.get(origin, 0)
            if size > limits.per_variable or len(self.seen) > limits.objects:
                self.is_cut = True
                continue
            before = len(tree.steps)
            self._expand(obj, layout, node)
            self._sizes[origin] = size + len(tree.steps) - before
            del obj
            if not node % 16:
                yield

    def _expand(self, obj: object, layout: Layout, node: int) -> None:
        tree = self.tree
        length = tree.lengths[node] = layout.length(obj)
        is_long = length > _MOST_NAMED_ITEMS
        if is_long:
            self._waiting[node] = obj
            self._long.append(node)
        if length > 1 and not is_long and not self.enters_libraries:
            self._describe_items(obj, layout, node)
        if (attributes := layout.attributes(obj)) is not None and layout.kind is not _CLASS:
            self.seen.add(id(attributes))
        for table in layout.tables(obj, with_items=not is_long):
            self._meet(table, node)

    def _describe_items(self, obj: object, layout: Layout, node: int) -> None:
        notes = self.tree.note(node)
        notes.most_items = layout.most_items(obj)
        for newest in layout.newest(obj, 1)[:1]:
            notes.item_type = self.layout_of(newest).name

    def _meet(self, table: Table, parent: int) -> None:
        """Arrays are opened at once, since NumPy refuses to resize one that we still hold."""
        # Not by recursion: each of a long chain of arrays may be an attribute of the one before.
        tables = [(table, parent)]
        while tables:
            self._meet_one(*tables.pop(), tables)
            if tables and len(self.seen) > self._limits.objects:
                self.is_cut = True
                return

    def _meet_one(self, table: Table, parent: int, further: list[tuple[Table, int]]) -> None:
        spell, keys, values = table
        tree, seen, layouts = self.tree, self.seen, self._layouts
        for key, obj in zip(keys, values, strict=False):
            layout = layouts.get(id(type(obj))) or self.layout_of(obj)
            kind = layout.kind
            if kind is _SKIPPED or (identity := id(obj)) in seen:
                continue
            if kind is _CLASS or kind is _FUNCTION:
                if not self._may_hold_data(obj, kind):
                    continue
                size = 0
            else:
                size = layout.size_of(obj)
                if kind is _LEAF and size < _LEAST_LEAF_BYTES and not layout.is_opaque:
                    continue
                if layout.is_builtin_container and not obj:
                    continue
            seen.add(identity)
            node = tree.grow(parent, spell(key), identity, layout)
            if kind is _MEASURED:
                further += ((inner, node) for inner in self._measure_named(obj, layout, node))
                continue
            tree.python_bytes[node] = size
            if kind is _LEAF:
                self._count_opaque(layout, node)
            else:
                self._waiting[node] = obj
                (self._optimizers if layout.role == "optimizer state" else self._queue).append(node)

    def _may_hold_data(self, obj: Any, kind: Kind) -> bool:
        if kind is _CLASS:
            return self.enters_libraries or module_of(obj) in self._user_modules
        return bool(obj.__closure__) or is_user_file(obj.__code__.co_filename)

    def _count_opaque(self, layout: Layout, node: int) -> None:
        if layout.is_opaque:
            self.tree.count(node, HOST, "opaque_objects")
            self.tree.note(node).opaque_type = layout.name

    def _measure_named(self, obj: object, layout: Layout, node: int) -> Iterable[Table]:
        """Returns what else it refers to."""
        contents = self.arrays.read(obj, layout)
        self.arrays.count(contents, node, self.tree.roles[node])
        self.tree.python_bytes[node] = object.__sizeof__(obj)
        if contents.graph is not None and layout.inspector:
            order = self.arrays.graph_node(layout.inspector, contents.graph).order
            self.tree.note(node).graph_order = order
            self._graphs.append((order or 0, node))
            self._waiting[-node] = obj
        if (referents := contents.referents) is not None:
            return [(".{}".format, referents, referents.values())] if referents else ()
        if not contents.buffers:
            self._waiting[node] = obj
            self._queue.append(node)
            return ()
        if (attributes := layout.attributes(obj)) is not None:
            self.seen.add(id(attributes))
        return list(layout.tables(obj))

    def _count_graph(self, array: object, node: int) -> Iterator[None]:
        layout = self.layout_of(array)
        if (graph := self.arrays.read(array, layout).graph) is None or not layout.inspector:
            return iter(())
        room = self._limits.objects - len(self.arrays.graph_orders)
        return self.arrays.count_graph(
            layout.inspector, graph, node, min(2 * self._limits.per_container, room)
        )

    def _measure_long(self, node: int) -> Iterator[None]:
        tree = self.tree
        if (container := self._waiting.get(node)) is None or not (layout := tree.layouts[node]):
            return
        self._describe_items(container, layout, node)
        length = tree.lengths[node] = layout.length(container)
        room = (self._limits.objects - len(self.seen)) // min(len(self._long) + 2, 64)
        allowance = max(min(self._limits.per_container, room), 0)
        started, done, first = self._work(), 0, None
        while done < length and (not done or self._work() - started < allowance):
            if len(self.seen) > self._limits.objects:
                self.is_cut = True
                return
            skipped, done = done, min(max(2 * done, _FIRST_CHUNK), done + _LARGEST_CHUNK)
            chunk = layout.newest(container, done, skipping=skipped)
            del container
            yield from self.absorb(chunk, node)
            if (container := self._waiting.get(node)) is None:
                return
            # What all the items share falls to the first chunk, so the rest show what one adds.
            first = first or tree.own_tally(node)
            if node not in tree.tallies:
                allowance = min(allowance, self._limits.per_plain_container)
        del self._waiting[node]
        if done < length and first:
            rest = add(tree.own_tally(node), first, -1) if done > _FIRST_CHUNK else first
            per_item = add({}, rest, 1 / max(done - _FIRST_CHUNK, _FIRST_CHUNK))
            tree.note(node).extent = Extent(units=length, per_unit=per_item)

    def _work(self) -> int:
        return len(self.seen) + len(self.arrays.graph_orders)

    def absorb(self, objects: list[object], node: int) -> Iterator[None]:
        """Credit `node` with these objects and all that they reach, without naming any."""
        most = min(len(self.seen) + 4 * self._limits.per_container, self._limits.objects)
        unopened: list[object] = []
        self._count(objects, node, unopened)
        objects.clear()
        for opened in count(1):
            if not opened % 64 or not unopened:
                yield
            if not unopened or len(self.seen) > most:
                self.is_cut |= bool(unopened)
                return
            if self.layout_of(unopened[-1]).kind is _MEASURED:
                yield from self._count_graph(unopened.pop(), node)
            else:
                self._count(gc.get_referents(unopened.pop()), node, unopened)

    def _count(self, objects: list[object], node: int, unopened: list[object]) -> None:
        """Arrays are measured at once, since NumPy refuses to resize one that we still hold."""
        tree, seen, layouts, role = self.tree, self.seen, self._layouts, self.tree.roles[node]
        for obj in objects:
            layout = layouts.get(id(type(obj))) or self.layout_of(obj)
            kind = layout.kind
            if kind is _SKIPPED or kind is _CLASS or id(obj) in seen:
                continue
            seen.add(id(obj))
            if kind is _MEASURED:
                contents = self.arrays.read(obj, layout)
                self.arrays.count(contents, node, role or layout.role)
                tree.python_bytes[node] += object.__sizeof__(obj)
                referents = contents.referents
                objects += gc.get_referents(obj) if referents is None else referents.values()
                if contents.graph is not None:
                    unopened.append(obj)
            elif kind is _LEAF:
                tree.python_bytes[node] += layout.size_of(obj)
                self._count_opaque(layout, node)
            elif layout.length(obj) > _MOST_NAMED_ITEMS:
                inner = tree.grow(node, ANY_ITEM, id(obj), layout)
                tree.python_bytes[inner] = layout.size_of(obj)
                self._waiting[inner] = obj
                self._long.append(inner)
            else:
                tree.python_bytes[node] += layout.size_of(obj)
                unopened.append(obj)
