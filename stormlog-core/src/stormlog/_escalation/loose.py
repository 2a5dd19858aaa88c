"""Ask the garbage collector for objects that no name leads to. It is never made to collect."""

import gc
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress, repeat
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from stormlog._source import is_user_file

_NEVER_GARBAGE = (type, ModuleType, CodeType)
_LONGEST_CONTAINER = 4096


def _select(
    generation: int, pick: Callable[[list[object]], Iterable[object]], picked: list[object]
) -> None:
    """Add to `picked` what the lazy, C-only iterator `pick(objects)` yields of a generation.

    The full list refers to tuples that other threads are still building, and they crash if they run
    while it exists. So it is made, read and emptied inside one call that runs no bytecode.
    """
    objects: list[object] = []
    fill = filter(None, map(objects.extend, map(gc.get_objects, [generation])))
    empty = filter(None, map(list.clear, [objects]))
    try:
        picked.extend(chain(fill, pick(objects), empty))
    finally:
        objects.clear()


def generators(generation: int) -> list[object]:
    """Those of the user's."""
    found: list[Any] = []
    _select(generation, lambda objects: compress(objects, _are(objects, GeneratorType)), found)
    return [generator for generator in found if is_user_file(generator.gi_code.co_filename)]


def _are(objects: list[object], cls: type) -> Iterator[bool]:
    return map(operator.is_, map(type, objects), repeat(cls))


@contextmanager
def newest(generations: Sequence[int], limit: int, known: set[int]) -> Iterator[list[object]]:
    """The objects that joined each generation last, without tuples and those with `known` ids."""

    def pick(objects: list[object]) -> Iterable[object]:
        trim = filter(None, map(objects.__delitem__, [slice(None, -limit)]))
        are_tuples = map(issubclass, map(type, objects), repeat(tuple))
        return chain(trim, compress(objects, map(operator.not_, are_tuples)))

    picked: list[object] = []
    unknown: list[object] = []
    try:
        for generation in generations:
            _select(generation, pick, picked)
        unknown += [o for o in picked if id(o) not in known and o is not unknown]
        picked.clear()
        yield unknown
    finally:
        # They hold our own new objects too, themselves included, and so would be cycles.
        picked.clear()
        unknown.clear()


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
