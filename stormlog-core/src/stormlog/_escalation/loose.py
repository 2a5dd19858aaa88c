"""Ask the garbage collector for objects that no name of the user's leads to. It never collects."""

import gc
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, compress, repeat
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from stormlog._source import is_user_file

_NEVER_GARBAGE = (type, ModuleType, CodeType)
_CONTAINERS = set(map(id, (list, dict, set, deque, OrderedDict, defaultdict)))
_OLDEST, _YOUNGEST = 400_000, 100_000
_LEAST_ITEMS = 8
_LONGEST_CONTAINER = 4096


@contextmanager
def _selected(
    generations: Iterable[int], pick: Callable[[list[Any]], Iterable[object]]
) -> Iterator[list[Any]]:
    """What the lazy, C-only iterator `pick(objects)` yields of each generation.

    The full list refers to tuples that other threads are still building, and they crash if they run
    while it exists. So it is made, read and emptied inside one call that runs no bytecode.
    """
    objects: list[object] = []
    picked: list[object] = []
    try:
        for generation in generations:
            fill = _only_effects(objects.extend, map(gc.get_objects, [generation]))
            empty = _only_effects(list.clear, [objects])
            picked.extend(chain(fill, pick(objects), empty))
        yield picked
    finally:
        # They hold our own new objects too, themselves included, and so would be cycles.
        objects.clear()
        picked.clear()


def _only_effects(act: Callable[[Any], object], arguments: Iterable[Any]) -> Iterator[object]:
    return filter(None, map(act, arguments))


def _of_types(objects: list[Any], type_ids: set[int]) -> Iterator[Any]:
    # By id, since hashing a class would ask its metaclass.
    return compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))


def instances(generation: int, cls: type) -> list[Any]:
    def pick(objects: list[object]) -> Iterable[object]:
        return compress(objects, map(issubclass, map(type, objects), repeat(cls)))

    with _selected([generation], pick) as found:
        return found.copy()


def keepers(generations: Sequence[int]) -> tuple[list[object], list[Any]]:
    """The user's generators, and the plain containers with more than a few items."""
    generators: list[Any] = []

    def pick(objects: list[object]) -> Iterable[object]:
        # Libraries make theirs on import, and loops as they start. In between lies the job's data.
        trim = _only_effects(objects.__delitem__, [slice(_OLDEST, -_YOUNGEST)])
        are_generators = map(operator.is_, map(type, objects), repeat(GeneratorType))
        note = _only_effects(generators.extend, [compress(objects, are_generators)])
        return chain(trim, note, _of_types(objects, _CONTAINERS))

    with _selected(generations, pick) as found:
        long = list(compress(found, map(_LEAST_ITEMS.__lt__, map(len, found))))
        own = {id(found), id(generators)}
    # The collector does not list a dict of plain values or NumPy arrays, but it lists its owner.
    owners = [c for c in long if type(c) is dict and len(c) < _LONGEST_CONTAINER]
    inner = list(_of_types(gc.get_referents(*owners), {id(dict)}))
    long += [d for d in inner if len(d) > _LEAST_ITEMS and not gc.is_tracked(d)]
    users = [g for g in generators if is_user_file(g.gi_code.co_filename)]
    generators.clear()
    return users, [container for container in long if id(container) not in own]


def is_whole(container: Any) -> bool:
    """C code makes a list at its full length and fills it later. To read a gap would crash."""
    return type(container) is not list or len(gc.get_referents(container)) == len(container)


def population(generations: Sequence[int]) -> int:
    return sum(map(len, map(gc.get_objects, generations)))


def newest(generations: Sequence[int], limit: int) -> AbstractContextManager[list[Any]]:
    """The objects that joined each generation last, without its tuples."""

    def pick(objects: list[object]) -> Iterable[object]:
        are_tuples = map(issubclass, map(type, objects), repeat(tuple))
        trim = _only_effects(objects.__delitem__, [slice(None, -limit)])
        return chain(trim, compress(objects, map(operator.not_, are_tuples)))

    return _selected(generations, pick)


def garbage(generations: Sequence[int], limit: int, alive: set[int]) -> list[object]:
    """Those of the newest objects that only keep each other alive.

    This is the collector's own test: take the references among them from their counts, and what
    has none left, and cannot be reached from one that has, is garbage.
    """
    with newest(generations, limit) as found:
        members = {
            id(obj): obj
            for obj in found
            if id(obj) not in alive and not issubclass(type(obj), _NEVER_GARBAGE)
        }
    try:
        return _unreachable(members)
    finally:
        # One of them may be this function's own cell for `members`.
        members.clear()


def _unreachable(members: dict[int, Any]) -> list[object]:
    edges = _edges(members)
    # This list has no references but ours, so its count is that of an object held from nowhere.
    probe: list[object] = []
    members[key := id(probe)] = probe
    del probe
    counts = dict(zip(members, map(sys.getrefcount, members.values()), strict=True))
    ours = counts.pop(key)
    for target in chain.from_iterable(edges.values()):
        counts[target] -= 1
    alive = [key for key, count in counts.items() if count != ours]
    for key in alive:
        if counts.pop(key, None) is not None:
            alive += edges.get(key, ())
    return [members[key] for key in counts]


def _edges(members: dict[int, Any]) -> dict[int, Sequence[int]]:
    edges: dict[int, Sequence[int]] = {}
    queue = list(members.values())
    for obj in queue:
        cls = type(obj)
        if id(cls) in _CONTAINERS and len(obj) > _LONGEST_CONTAINER:
            continue
        referents = gc.get_referents(obj)
        # A tuple that another object refers to is complete, and may close a cycle.
        if cls is not FunctionType and cls is not FrameType:
            for referent in referents:
                if type(referent) is tuple and id(referent) not in members:
                    members[id(referent)] = referent
                    queue.append(referent)
        if targets := tuple(filter(members.__contains__, map(id, referents))):
            edges[id(obj)] = targets
    return edges
