"""Find holders again, and place a probe on the memory that changes as each of them grows."""

import gc
import io
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

from stormlog._census import frames, unreachable
from stormlog._census.census import GARBAGE, UNNAMED, Surveyor
from stormlog._census.gaps import is_whole
from stormlog._census.layouts import Kind, Layouts, Table, cache_store, namespace_of
from stormlog._census.naming import Group
from stormlog._census.probes import Count, InPlaceGrowth, Probe, Rebinding
from stormlog._census.roots import Roots
from stormlog._census.safe_read import Limits, Rest, read_safely
from stormlog._census.tree import Node
from stormlog._model.inspectors import Inspector
from stormlog._process.raw_memory import BODY, CLASS, WORD, read_words

_MOST_ITEMS = 4096
_WATCHED_ITEMS = 16
# A dict's header goes on with its length, a tag, its table and perhaps a separate one of values.
_TABLES_OF_A_DICT = BODY + 2
_MOST_WORDS = 2**16
# How far a pointer to an array's graph is looked for: the fields of a struct, and the structs.
_FIELDS, _DEPTH = 16, 3

_basic_size: Callable[[type], int] = vars(type)["__basicsize__"].__get__


def probes_for(
    groups: Sequence[Group], is_lasting: Callable[[Node], bool], surveyor: Surveyor, rest: Rest
) -> list[Probe | None]:
    def work(limits: Limits) -> list[Probe | None]:
        return list(map(_Placer(is_lasting, surveyor.inspectors, limits).probe, groups))

    return read_safely(work, rest, job_waits=surveyor.job_waits)


class _Placer:
    def __init__(
        self, is_lasting: Callable[[Node], bool], inspectors: Sequence[Inspector], limits: Limits
    ) -> None:
        self._is_lasting, self._roots, self._limits = is_lasting, Roots(), limits
        self._layout_of = Layouts(inspectors, self._roots.user_modules, limits.reads_native).of

    def probe(self, group: Group) -> Probe | None:
        node, path = group.node, group.node.path
        if node.notes.shared:
            # Its count of references rises on the line that makes another item.
            return InPlaceGrowth([Count(*node.notes.shared, start=0, stop=1)])
        if not path or path[0].step in (GARBAGE, UNNAMED):
            return None
        objects = self._resolve(path)
        if len(objects) > len(path) and self._is_lasting(node):
            return self._in_place_growth(objects[-1], gains_items=group.members[0].gained_items > 0)
        # Some name on the way is given a new, larger object each time. Watch the first such.
        index = next((i for i, link in enumerate(path) if not self._is_lasting(link)), 0)
        # A state that is rebuilt at each step often gets its old address, and so seems to last.
        while 0 < index < len(objects) and path[index - 1].step and _is_immutable(objects[index]):
            index -= 1
        if index + 1 >= len(objects) or objects[index] is None:
            return None
        return self._rebinding(objects[index], objects[index + 1])

    def _resolve(self, path: list[Node]) -> list[object]:
        """The namespace that the path starts in, and then its objects, as far as they exist."""
        roots, first = self._roots, path[0]
        objects: list[object] = []
        if first.step:
            for namespace, table in chain(roots.of_the_user(), roots.of_library_frames()):
                if found := _find(first, [table], by_identity=False):
                    objects = [namespace, *found]
                    break
            # The variable of a callback is there only during a call, but its object lasts.
            if not objects and self._limits.lists_all and self._is_lasting(first):
                same = (obj for obj in gc.get_objects() if id(obj) == first.identity)
                objects = next(([None, obj] for obj in filter(is_whole, same)), [])
        elif self._limits.lists_all:
            holders = chain(*unreachable.generators_and_containers(gc.get_objects()))
            same = (obj for obj in holders if id(obj) == first.identity and is_whole(obj))
            objects = next(([None, obj] for obj in same), [])
        for node in path[1:]:
            if not objects or not (found := _find(node, self._tables(objects[-1]))):
                break
            objects += found
        return objects

    def _tables(self, obj: object) -> Iterator[Table]:
        layout = self._layout_of(obj)
        return layout.tables(obj, with_items=layout.length(obj) <= _MOST_ITEMS)

    def _in_place_growth(self, obj: object, *, gains_items: bool) -> InPlaceGrowth:
        layout = self._layout_of(obj)
        if gains_items:
            return InPlaceGrowth([self._count(obj)], least=layout.length(obj) // 2)
        # It grows by new attributes, in place, or in each of its items.
        parts: list[object] = [layout.attributes(obj)]
        if layout.length(obj) > 0:
            items = list(islice(layout.newest_first(obj)[0], _WATCHED_ITEMS))
            parts += items + gc.get_referents(*items)[: 2 * _WATCHED_ITEMS]
        containers = [part for part in parts if self._layout_of(part).length(part) >= 0]
        return InPlaceGrowth(list(map(self._count, [obj, *containers])))

    def _count(self, obj: object) -> Count:
        layout = self._layout_of(obj)
        if layout.length(obj) >= 0:
            # Every kind of container begins with its length.
            store = obj if layout.container else cache_store(obj)
            return Count(id(store), id(type(store)))
        is_plain = layout.kind is Kind.LEAF or issubclass(layout.cls, io.StringIO)
        stop = _basic_size(layout.cls) // WORD if is_plain else BODY
        return Count(id(obj), id(type(obj)), stop=stop)

    def _rebinding(self, owner: object, obj: object) -> Rebinding | None:
        frame = self._layout_of(owner).frame(owner)
        slot = next(_slots_with(id(obj), self._stores(frame or owner)), None)
        if slot is None:
            return None
        probe = Rebinding(slot, id(type(obj)))
        if frame:
            code = id(frame.f_code)
            probe.guard = next(((at, code) for at in _slots_with(code, [frames.span(frame)])), None)
        layout = self._layout_of(obj)
        # `total += loss` keeps the tensor but gives it a new graph.
        if (graph := layout.contents(obj).graph) is not None:
            probe.inside = _way_to(graph, obj) or probe.inside
        return probe

    def _stores(self, owner: Any) -> Iterator[tuple[int, int]]:
        """Where it keeps its references: each stretch's address, and its length in words."""
        layout = self._layout_of(owner)
        if type(owner) is types.FrameType:
            yield frames.span(owner)
            for word in read_words(*frames.span(owner)) or ():
                if read_words(word + CLASS * WORD, 1) == [id(types.CellType)]:
                    yield word + BODY * WORD, 1
            return
        if layout.kind is Kind.FUNCTION:
            yield from ((id(cell) + BODY * WORD, 1) for cell in owner.__closure__ or ())
        if layout.container is list:
            yield (read_words(id(owner), BODY + 2) or [0])[-1], layout.length(owner)
        attributes = layout.attributes(owner) or {}
        dicts: list[Any] = [
            owner,
            attributes,
            *(dict.get(attributes, n) for n in layout.attribute_tables),
        ]
        if layout.kind in (Kind.CLASS, Kind.FUNCTION):
            dicts += gc.get_referents(owner)
        for store in dicts:
            if issubclass(type(store), dict) and (header := read_words(id(store), BODY + 4)):
                table, values = header[_TABLES_OF_A_DICT:]
                # Separate values are as many as the keys that all instances share, 30 at most.
                size = dict.__sizeof__(store) - dict.__basicsize__
                yield values or table, max(size // WORD, dict.__len__(store) + 1)
        yield id(owner), object.__sizeof__(owner) // WORD


def _slots_with(word: int, stores: Iterable[tuple[int, int]]) -> Iterator[int]:
    for address, length in stores:
        words = read_words(address, min(length, _MOST_WORDS)) or []
        if word in words:
            yield address + words.index(word) * WORD


def _way_to(graph: object, array: object) -> tuple[int, ...]:
    """The offsets by which pointers lead from an array to the native object that `graph` wraps."""
    target = (read_words(id(graph) + BODY * WORD, 1) or [0])[0]
    ways: list[tuple[tuple[int, ...], int]] = [((), id(array))] if target else []
    for _ in range(_DEPTH):
        further: list[tuple[tuple[int, ...], int]] = []
        for way, address in ways:
            for index, word in zip(count(), read_words(address, _FIELDS) or ()):
                if word == target:
                    return (*way, index * WORD)
                further.append(((*way, index * WORD), word))
        ways = further
    return ()


def _is_immutable(obj: object) -> bool:
    """A tuple, or a frozen dataclass such as Flax's TrainState."""
    names = namespace_of(type(obj))
    is_frozen = "__dataclass_fields__" in names and "__setattr__" in names
    return is_frozen or issubclass(type(obj), tuple)


def _find(node: Node, tables: Iterable[Table], *, by_identity: bool = True) -> list[object]:
    listed = [(spell, keys, list(values)) for spell, keys, values in tables]
    if by_identity and not node.is_array:
        for obj in chain.from_iterable(values for _, _, values in listed):
            if id(obj) == node.identity:
                return [obj]
    for spell, keys, values in listed if node.step else ():
        for key, obj in zip(keys, values, strict=False):
            if spell(key) == node.step:
                return [obj]
    return []
