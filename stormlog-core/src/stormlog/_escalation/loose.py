"""Ask the garbage collector for objects that no name leads to. It is never made to collect."""

import gc
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat
from types import CodeType, FrameType, FunctionType, ModuleType

_NEVER_GARBAGE = (type, ModuleType, CodeType)
_LONGEST_CONTAINER = 4096


def _select(generation: int, pick: Callable[[list[object]], Iterable[object]]) -> list[object]:
    """The objects of a generation that the lazy, C-only iterator `pick(objects)` yields.

    The full list refers to tuples that other threads are still building, and they crash if they run
    while it exists. So it is made, read and emptied inside one call that runs no bytecode.
    """
    objects: list[object] = []
    fill = map(objects.extend, map(gc.get_objects, [generation]))
    empty = map(list.clear, [objects])
    try:
        return list(chain(fill, pick(objects), empty))[1:-1]
    finally:
        objects.clear()


def instances(cls: type, generation: int) -> list[object]:
    return _select(
        generation,
        lambda objects: compress(objects, map(operator.is_, map(type, objects), repeat(cls))),
    )


def newest(generation: int, limit: int) -> list[object]:
    """The objects that joined a generation last, oldest first, without its tuples."""

    def pick(objects: list[object]) -> Iterable[object]:
        trim = map(objects.__delitem__, [slice(None, -limit)])
        types = map(type, objects)
        no_tuples = compress(objects, map(operator.not_, map(issubclass, types, repeat(tuple))))
        return chain(filter(None, trim), no_tuples)

    return _select(generation, pick)


def population(generations: Sequence[int]) -> int:
    return sum(map(len, map(gc.get_objects, generations)))


def garbage_among(objects: list[object]) -> list[object]:
    """Those that only each other keep alive. `objects` is emptied, and nothing else may hold them.

    This is the collector's own test: take the references among them from their counts, and what
    has none left, and cannot be reached from one that has, is garbage.
    """
    members = {id(o): o for o in objects if not issubclass(type(o), _NEVER_GARBAGE)}
    objects.clear()
    edges = _edges(members)
    # The probe has no references but ours, so its count is that of an object held from nowhere.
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


def _edges(members: dict[int, object]) -> dict[int, Sequence[int]]:
    edges: dict[int, Sequence[int]] = {}
    queue = list(members.values())
    for obj in queue:
        cls = type(obj)
        if (cls is list or cls is dict or cls is set) and len(obj) > _LONGEST_CONTAINER:  # type: ignore[arg-type]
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
