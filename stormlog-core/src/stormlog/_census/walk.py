"""Walk the job's objects from its names, breadth first, so each is credited to its shortest name.

What lies near a name gets a node of its own. The rest is measured in bulk, by C calls alone.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, islice
from operator import not_
from typing import Any

from stormlog._census.arrays import Arrays
from stormlog._census.layouts import (
    Kind,
    Layout,
    Layouts,
    Step,
    Table,
    attribute,
    module_of,
    unnamed,
)
from stormlog._census.object_places import LARGE_BYTES, ObjectPlaces
from stormlog._census.roots import Root, Roots
from stormlog._census.safe_read import Limits
from stormlog._census.tree import TOP, Tally, Tree, add
from stormlog._model.inspectors import Inspector
from stormlog._model.records import HOST
from stormlog._model.source import is_user_file

# The items of a longer container get no names of their own.
_MOST_NAMED_ITEMS = 256
# One variable may take this share of the names.
_SHARE_OF_NAMES = 1 / 12
# A smaller leaf gets no node, and costs this share of one.
_LEAST_LEAF_BYTES, _SMALL_LEAF_SHARE = 256, 1 / 8
_FIRST_CHUNK, _BATCH = 32, 1024
_MOST_SHARING_THE_TIME = 16

_SKIPPED, _LEAF, _MEASURED = Kind.SKIPPED, Kind.LEAF, Kind.MEASURED
_CLASS, _FUNCTION = Kind.CLASS, Kind.FUNCTION
# The count of an object in a batch that one other object refers to.
_ONE_REFERRER = next(map(sys.getrefcount, [object()])) + 1


class Walk:
    def __init__(
        self,
        roots: Roots,
        inspectors: Sequence[Inspector],
        limits: Limits,
        *,
        is_wide: bool = False,
    ) -> None:
        """With `is_wide`, `seen` gets every object that could hold another."""
        self.layouts = Layouts(inspectors, roots.user_modules, limits.reads_native)
        self.tree = Tree(self.layouts.of)
        self.seen = set(map(id, roots.namespaces.values()))
        self.arrays = Arrays(self.tree, self.layouts, self.seen)
        self.objects = ObjectPlaces()
        self.enters_libraries = False
        self._user_modules, self._limits, self._is_wide = roots.user_modules, limits, is_wide
        self._ends_s, self._counted = limits.clock() + limits.seconds, 0
        self._queue: deque[int] = deque()
        self._optimizers: list[int] = []
        self._long: list[int] = []
        self._unopened: list[int] = []
        # What an inspector says that an array refers to.
        self._referents: dict[int, Mapping[str, object]] = {}
        self._graphs: list[tuple[int, int, Inspector, object]] = []
        self._named = 0.0
        self._named_by_variable: dict[int, float] = defaultdict(float)

    def is_over(self) -> bool:
        counted = self._counted + self._named + len(self.arrays.graph_orders)
        return counted > self._limits.objects or self._limits.clock() > self._ends_s

    def start_at(self, roots: Iterable[Root]) -> None:
        for namespace, table in roots:
            self.seen.add(id(namespace))
            self.meet(table, TOP)

    def finish(self, carriers: Collection[tuple[Step, ...]] = ()) -> None:
        """Measure all that was met. The arrays at the paths `carriers` claim their graphs first."""
        tree = self.tree
        deque(self.expand(), maxlen=0)
        # Later than short containers, so that a long list is not credited with the weights.
        self._measure_long_containers()
        while self._unopened:
            node = self._unopened.pop()
            self.absorb(self._referred_to(tree.objects[node], self._referents.get(node)), node)
        # Oldest first: a loss reaches the graphs that a hidden state carries, but only for a step.
        self._graphs.sort(key=lambda g: -g[0] if carriers and tree.path(g[1]) in carriers else g[0])
        for _, node, inspector, graph in self._graphs:
            self.arrays.count_graph(inspector, graph, node, self.is_over)
        self._graphs.clear()

    def finish_graphs(self) -> None:
        """Measure the Python objects that graphs keep.

        This comes after every name, since a checkpoint's closure may lead to the whole program.
        """
        self.arrays.is_inside_graphs = True
        while self.arrays.kept:
            node = next(iter(self.arrays.kept))
            self.absorb(self.arrays.kept.pop(node), node)
        self.arrays.is_inside_graphs = False

    def expand(self) -> Iterator[None]:
        """Name what the queued objects lead to, short of long containers. Yields after each."""
        tree, queue, most = self.tree, self._queue, self._limits.names
        while queue or self._optimizers:
            if not queue:
                # Later than models, whose parameters they also refer to.
                queue += self._optimizers
                self._optimizers.clear()
            node, before = queue.popleft(), self._named
            origin, is_long = tree.origins[node], tree.lengths[node] > _MOST_NAMED_ITEMS
            if self.is_over():
                tree.unfinished[node] = {}
            elif before > most or self._named_by_variable[origin] > _SHARE_OF_NAMES * most:
                (self._long if is_long else self._unopened).append(node)
            else:
                if is_long:
                    self._long.append(node)
                for table in self._tables(node, with_items=not is_long):
                    self.meet(table, node)
                self._named_by_variable[origin] += self._named - before
                yield

    def _layout(self, node: int) -> Layout:
        return self.layouts.of(self.tree.objects[node])

    def _tables(self, node: int, *, with_items: bool = True) -> Iterable[Table]:
        if referents := self._referents.get(node):
            return [(attribute, referents, referents.values())]
        obj, layout = self.tree.objects[node], self._layout(node)
        if (attributes := layout.attributes(obj)) is not None:
            self.seen.add(id(attributes))
        return layout.tables(obj, with_items=with_items)

    def meet(self, table: Table, parent: int) -> None:
        spell, keys, values = table
        tree, seen, layout_of = self.tree, self.seen, self.layouts.of
        for key, obj in zip(keys, values, strict=False):
            layout = layout_of(obj)
            kind = layout.kind
            if kind is _SKIPPED or id(obj) in seen:
                continue
            if kind is _CLASS or kind is _FUNCTION:
                if not self._may_hold_data(obj, kind):
                    continue
                size = 0
            elif kind is _MEASURED:
                size = object.__sizeof__(obj)
            else:
                size = layout.bytes_of((obj,))
                is_small = kind is _LEAF and size < _LEAST_LEAF_BYTES and not layout.is_opaque
                if is_small or (layout.is_builtin_container and not obj):
                    seen.add(id(obj))
                    tree.python_bytes[parent] += size
                    self._named += _SMALL_LEAF_SHARE
                    continue
            seen.add(id(obj))
            node = tree.grow(parent, spell, key, obj)
            tree.python_bytes[node] = size
            if size >= LARGE_BYTES:
                self.objects.note([obj], size, node)
            self._named += 1
            if layout.technique_readers:
                self.arrays.techniques.update(layout.techniques([obj]))
            if kind is _MEASURED:
                self._measure_named(obj, layout, node)
            elif kind is _LEAF:
                self._count_opaque(layout, node, 1)
            else:
                (self._optimizers if layout.role == "optimizer state" else self._queue).append(node)

    def _may_hold_data(self, obj: Any, kind: Kind) -> bool:
        if kind is _CLASS:
            return self.enters_libraries or module_of(obj) in self._user_modules
        return bool(obj.__closure__) or is_user_file(obj.__code__.co_filename)

    def _count_opaque(self, layout: Layout, node: int, objects: int) -> None:
        if layout.is_opaque:
            self.tree.count(node, HOST, "opaque_objects", objects)
            self.tree.note(node).opaque_type = layout.name

    def _measure_named(self, obj: object, layout: Layout, node: int) -> None:
        contents = layout.contents(obj)
        parts = self.arrays.count(contents, layout, node)
        if contents.graph is not None and layout.inspector:
            order = self.arrays.graph_node(layout.inspector, contents.graph).order
            self.tree.note(node).graph_order = order
            self._graphs.append((order or 0, node, layout.inspector, contents.graph))
        if contents.referents is None:
            self._queue.append(node)
        elif contents.referents:
            self._referents[node] = contents.referents
            self._queue.append(node)
        self.absorb(parts, node)

    def measure_containers(self, containers: Iterable[object], seconds: float) -> range:
        """In bulk, newest items first, and for at most so long. Returns their nodes."""
        first, ends_s = len(self.tree.parents), self._ends_s
        self.meet((unnamed, count(), containers), TOP)
        self._long += self._queue
        self._queue.clear()
        self._ends_s = min(self._limits.clock() + seconds, ends_s)
        self._measure_long_containers(first_chunk=1)
        self._ends_s = ends_s
        return range(first, len(self.tree.parents))

    def _measure_long_containers(self, first_chunk: int = _FIRST_CHUNK) -> None:
        """Each in turn. They share the time only if it may not suffice."""
        waiting = deque(self._measure_long(node, first_chunk) for node in self._long)
        self._long.clear()
        while waiting:
            now_s, sharers = self._limits.clock(), min(len(waiting), _MOST_SHARING_THE_TIME)
            until_s, chunks = now_s + (self._ends_s - now_s) / sharers, waiting.popleft()
            if any(self._limits.clock() > until_s for _ in chunks):
                waiting.append(chunks)

    def _measure_long(self, node: int, first_chunk: int) -> Iterator[None]:
        """Newest items first, since they show what the next will add. Yields after each chunk."""
        tree, done = self.tree, 0
        first = tree.own_tally(node)
        per_item: Tally = {}
        columns = self._layout(node).newest_first(tree.objects[node])
        while done < tree.lengths[node] and not self.is_over():
            size = min(max(done, first_chunk), _BATCH)
            self.absorb(list(chain(*(islice(column, size) for column in columns))), node)
            # A chunk that was cut short would make the items seem smaller.
            if node in tree.unfinished and per_item:
                break
            done += size
            measured = done - first_chunk or done
            per_item = add({}, add(tree.own_tally(node), first, -1), 1 / measured)
            # What all the items share falls to the first chunk, so the rest show what one adds.
            if done == first_chunk:
                first = tree.own_tally(node)
            yield
        if done < tree.lengths[node] or node in tree.unfinished:
            tree.unfinished[node] = per_item

    def absorb(self, pending: list[object], node: int) -> None:
        """Credit `node` with these objects and all that they reach, without naming any."""
        while pending:
            if self.is_over():
                self.tree.unfinished.setdefault(node, {})
                return
            batch = pending[-_BATCH:]
            del pending[-_BATCH:]
            for group in self._unseen_by_class(batch):
                pending += self._count(group, node)

    def _unseen_by_class(self, batch: list[object]) -> Iterable[list[object]]:
        # What only one object refers to is met only once, and most objects are so.
        are_shared = list(map(_ONE_REFERRER.__lt__, map(sys.getrefcount, batch)))
        ids = list(map(id, batch))
        are_unseen = map(not_, map(self.seen.__contains__, ids))
        unseen = dict(compress(zip(ids, batch, strict=True), are_unseen)).values()
        self.seen.update(compress(ids, are_shared))
        self._counted += len(unseen)
        groups: dict[int, list[object]] = defaultdict(list)
        homes = map(groups.__getitem__, map(id, map(type, unseen)))
        deque(map(list.append, homes, unseen), maxlen=0)
        return groups.values()

    def _count(self, group: list[object], node: int) -> list[object]:
        """The objects are of one class. Returns what they refer to."""
        layout = self.layouts.of(group[0])
        if layout.kind is _SKIPPED or layout.kind is _CLASS:
            return []
        if self._is_wide and layout.kind is not _LEAF:
            self.seen.update(map(id, group))
        if layout.technique_readers:
            self.arrays.techniques.update(layout.techniques(group))
        if layout.kind is _MEASURED:
            return [found for obj in group for found in self._measure(obj, layout, node)]
        self.tree.python_bytes[node] += (size := layout.bytes_of(group))
        self.objects.note(group, size, node)
        if layout.kind is _LEAF:
            self._count_opaque(layout, node, len(group))
            return []
        if layout.kind is _FUNCTION:
            group = [function for function in group if self._may_hold_data(function, _FUNCTION)]
        found = layout.referents(group)
        self.tree.python_bytes[node] += layout.bytes_per_referent * len(found)
        return found

    def _measure(self, obj: object, layout: Layout, node: int) -> list[object]:
        contents = layout.contents(obj)
        found = self.arrays.count(contents, layout, node)
        self.tree.python_bytes[node] += object.__sizeof__(obj)
        if contents.graph is not None and layout.inspector:
            self.arrays.count_graph(layout.inspector, contents.graph, node, self.is_over)
        return found + self._referred_to(obj, contents.referents)

    def _referred_to(self, obj: object, named: Mapping[str, object] | None) -> list[object]:
        return self.layouts.of(obj).referents([obj]) if named is None else list(named.values())
