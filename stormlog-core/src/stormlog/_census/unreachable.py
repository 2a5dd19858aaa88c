"""Ask the garbage collector for objects that no name of the user's leads to. It never collects."""

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, compress, filterfalse, repeat
from operator import not_, sub
from types import GeneratorType
from typing import Any

from stormlog._census.layouts import LRU_CACHE, cache_store
from stormlog._model.source import is_user_file
from stormlog._process.stacks import calling, uninterrupted

_CONTAINERS = set(map(id, (list, dict, set, deque, OrderedDict, defaultdict)))
_LEAST_ITEMS = 8
_BATCH = 4096
_WORTH_REPEATING = 12
# The count of an object that nothing but two lists of ours refer to.
_IN_TWO_LISTS = next(map(sys.getrefcount, [object()])) + 1


def instances(cls: type) -> list[Any]:
    """The full list has tuples that other threads are building. They would crash if they ran."""
    objects: list[object] = []
    found: list[Any] = []
    wanted = compress(objects, map(issubclass, map(type, objects), repeat(cls)))
    listing = chain.from_iterable(calling([gc.get_objects]))
    uninterrupted([partial(objects.extend, listing), partial(found.extend, wanted)], objects)
    return found


def all_but(seen: Collection[int]) -> list[object]:
    objects = gc.get_objects()
    rest = list(compress(objects, map(not_, map(seen.__contains__, map(id, objects)))))
    # On Python 3.10 it has this very frame in it, which would be a cycle.
    objects.clear()
    return rest


def of_types(objects: list[Any], type_ids: Collection[int]) -> Iterator[Any]:
    # By id, since hashing a class would ask its metaclass.
    return compress(objects, map(type_ids.__contains__, map(id, map(type, objects))))


def _referents(objects: list[object]) -> Iterator[list[object]]:
    for start in range(0, len(objects), _BATCH):
        yield gc.get_referents(*objects[start : start + _BATCH])


def generators_and_containers(objects: list[object]) -> tuple[list[object], list[Any]]:
    """Among these, the user's generators, and the plain containers with more than a few items."""
    containers = list(of_types(objects, _CONTAINERS))
    # The collector does not list a dict of plain values or NumPy arrays, but it lists its owner.
    for referents in _referents(objects):
        containers += filterfalse(gc.is_tracked, of_types(referents, {id(dict)}))
    caches = list(of_types(objects, {id(LRU_CACHE)}))
    # A cache stands for its dict, to which no name leads.
    stores = set(map(id, map(cache_store, caches)))
    long = compress(containers, map(_LEAST_ITEMS.__lt__, map(len, containers)))
    generators = of_types(objects, {id(GeneratorType)})
    return (
        [generator for generator in generators if is_user_file(generator.gi_code.co_filename)],
        [each for each in long if id(each) not in stores]
        + [cache for cache in caches if length_of(cache) > _LEAST_ITEMS],
    )


def length_of(container: Any) -> int:
    return len(cache_store(container) if type(container) is LRU_CACHE else container)


def garbage(objects: list[object]) -> list[object]:
    """Those that only keep each other alive. Of ours, only this list may refer to them.

    This is the collector's own test: what is referred to from outside is alive, and so is all that
    it leads to.
    """
    doubted = objects.copy()
    # To repeat the test on the rest is quicker than to follow references, while it finds many.
    while True:
        are_alive = _are_held_from_outside(doubted)
        if sum(are_alive) <= len(doubted) // _WORTH_REPEATING:
            break
        doubted = list(compress(doubted, map(not_, are_alive)))
    alive = list(compress(doubted, are_alive))
    rest = dict(compress(zip(map(id, doubted), doubted, strict=True), map(not_, are_alive)))
    while alive:
        ids = map(id, chain.from_iterable(_referents(alive)))
        alive = list(map(rest.pop, filter(rest.__contains__, ids)))
    return list(rest.values())


def _are_held_from_outside(objects: list[object]) -> list[bool]:
    before = list(map(sys.getrefcount, objects))
    # While we hold what they refer to, each count is higher by the references from among them.
    held = list(_referents(objects))
    inside = list(map(sub, map(sys.getrefcount, objects), before))
    del held
    return list(map(_IN_TWO_LISTS.__lt__, map(sub, before, inside)))
