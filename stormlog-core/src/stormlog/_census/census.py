"""Take a census: one walk over the job's objects, as they were at one moment."""

import heapq
import math
import sys
import types
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import count, islice, takewhile
from typing import Any

import attrs

from stormlog._base.errors import StoppedError
from stormlog._census import unreachable
from stormlog._census.gaps import is_whole
from stormlog._census.layouts import Kind, Step, Variable, unnamed
from stormlog._census.parts import Claim, Found, Origins, found_by_origin
from stormlog._census.roots import Roots
from stormlog._census.safe_read import LONGEST_S, Limits, Rest, read_safely
from stormlog._census.tree import TOP, Node
from stormlog._census.unused import unused_in
from stormlog._census.waiting import Waiting, waiting_in_the_job
from stormlog._census.walk import Walk
from stormlog._model.contents import part_role
from stormlog._model.error_text import harmless_description
from stormlog._model.events import Settings
from stormlog._model.inspectors import Buffer, Inspector
from stormlog._model.observations import Unused
from stormlog._model.records import HOST
from stormlog._process.originals import time

GARBAGE = Variable("", "garbage")
UNNAMED = Variable("", "unnamed")

_MOST_GROWN, _FIRST_SIGHT_S = 64, 0.5
_MOST_SHAPES, _LONGEST_BATCH = 32, 8
_MOST_LENGTHS = 200_000
_NAMES_IN_LIBRARIES = 1_000_000


@attrs.frozen(kw_only=True)
class Lengths:
    """Of the containers that the user's names do not reach.

    To name all that the libraries hold takes seconds. To compare their lengths does not.
    """

    ids: "array[int]" = attrs.field(factory=lambda: array("Q"))
    lengths: "array[int]" = attrs.field(factory=lambda: array("Q"))
    # The ids of those that have got longer at some time.
    grown: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class Clues:
    """What earlier censuses leave for the next."""

    # The steps to arrays whose earlier autograd graph turned up inside a later one.
    carriers: Collection[tuple[Step, ...]] = ()
    graph_orders: Collection[int] = ()
    lengths: Lengths = attrs.field(factory=Lengths)


@attrs.frozen(kw_only=True)
class Snapshot:
    time_s: float
    # Each after its parent.
    nodes: list[Node]
    roles: dict[str, dict[str, int]]
    found: dict[Found, int]
    shapes: dict[tuple[Step, ...], tuple[int, ...]]
    techniques: tuple[str, ...]
    settings: tuple[Settings, ...]
    unused: tuple[Unused, ...]
    # Those of the clues' autograd nodes that it met.
    graph_orders: Collection[int]
    lengths: Lengths | None
    # It covered garbage and the containers that no name of the user's leads to.
    is_wide: bool
    # Something was not measured.
    is_cut: bool
    no_copy: str | None
    python_blocks: int
    # The first error of each inspector that raised one, by its id.
    faults: dict[int, str]


@attrs.frozen(kw_only=True)
class Surveyor:
    inspectors: Sequence[Inspector]
    failed: Callable[[Inspector, str], None]
    # A thread of the job's has asked, and stands by.
    job_waits: bool = False
    # Not where the collector has just run.
    seeks_garbage: bool = True
    # That can take a second walk, so only the recorder's censuses do.
    seeks_unused: bool = False
    # What the host's trace knows, if there is one.
    origins: Callable[[], Origins | None] = lambda: None

    def shield(self, code: types.CodeType) -> None:
        for inspector in self.inspectors:
            try:
                inspector.shield(code)
            except Exception as error:  # noqa: BLE001 - a plugin's code
                self.failed(inspector, harmless_description(error))
                raise StoppedError("tracing could have disturbed a compiler") from None

    def take(
        self,
        rest: Rest,
        clues: Clues | None = None,
        *,
        is_wide: bool = False,
        notes_lengths: bool = False,
        unwound: Sequence[types.FrameType] = (),
        longest_s: float = LONGEST_S,
    ) -> Snapshot:
        """From the user's globals, and from the locals of every running function.

        `notes_lengths` is the quick part of a wide census, which the next one can compare with.
        """

        def work(limits: Limits) -> Snapshot:
            wide = is_wide and limits.lists_all
            snapshot = _take(Roots(unwound), self, limits, clues or Clues(), is_wide=wide)
            if notes_lengths and limits.lists_all and not wide:
                containers = unreachable.generators_and_containers(unreachable.all_but(()))[1]
                return attrs.evolve(snapshot, lengths=_compared(containers, Lengths()))
            return snapshot

        snapshot = read_safely(work, rest, job_waits=self.job_waits, longest_s=longest_s)
        for inspector in self.inspectors:
            if reason := snapshot.faults.get(id(inspector)):
                self.failed(inspector, reason)
        return snapshot

    def path_in_libraries(self, rest: Rest, identity: int) -> Sequence[Step]:
        """The shortest way to an object from any module's globals, if there is one."""

        def work(limits: Limits) -> Sequence[Step]:
            roots = Roots()
            walk = Walk(roots, self.inspectors, attrs.evolve(limits, names=_NAMES_IN_LIBRARIES))
            walk.enters_libraries = True
            walk.start_at(roots.of_library_modules())
            for _ in takewhile(lambda _: identity not in walk.seen, walk.expand()):
                pass
            ids = list(map(id, walk.tree.objects))
            return walk.tree.path(ids.index(identity)) if identity in ids else ()

        return read_safely(work, rest, job_waits=self.job_waits)


def _take(
    roots: Roots, surveyor: Surveyor, limits: Limits, clues: Clues, *, is_wide: bool
) -> Snapshot:
    time_s, blocks = time.monotonic(), sys.getallocatedblocks()
    walk = Walk(roots, surveyor.inspectors, limits, is_wide=is_wide)
    waiting = list(waiting_in_the_job()) if limits.lists_all else []
    # Set aside until every other name has had what it leads to.
    roots.set_aside = {id(each) for alike in waiting for each in (*alike.items, *alike.owners)}
    walk.seen |= roots.set_aside
    for group in (roots.of_the_user, roots.of_library_frames):
        walk.start_at(group())
        walk.finish(clues.carriers)
    walk.seen -= roots.set_aside
    roots.set_aside = set()
    _count_waiting(walk, waiting)
    walk.finish_graphs()
    lengths = None
    if is_wide and not walk.is_over():
        lengths = _from_elsewhere(walk, clues.lengths, seeks_garbage=surveyor.seeks_garbage)
    unread = any(layout.inspector and not layout.read for layout in walk.layouts.values())
    kept, roles = walk.tree.summary(), walk.arrays.settle_roles()
    found = found_by_origin(
        _claims(walk, kept, _stacks(walk, surveyor, limits)), surveyor.origins()
    )
    shapes = dict(islice(_shapes(walk), _MOST_SHAPES))
    unused: tuple[Unused, ...] = ()
    if surveyor.seeks_unused and not (limits.no_copy or walk.tree.unfinished):
        again = partial(Walk, roots, surveyor.inspectors, limits)
        unused = tuple(each for each in unused_in(roots, walk, kept.values(), again) if each.bytes)
    # If the walk has met anything of ours, this would be part of a cycle that kept the job's.
    walk.tree.objects.clear()
    return Snapshot(
        time_s=time_s,
        nodes=list(kept.values()),
        roles=roles,
        found=found,
        shapes=shapes,
        techniques=tuple(sorted(each for each in walk.arrays.techniques if type(each) is str)),
        settings=tuple(each for each in walk.arrays.techniques if isinstance(each, Settings)),
        unused=unused,
        graph_orders=walk.arrays.graph_orders.intersection(clues.graph_orders),
        lengths=lengths,
        is_wide=lengths is not None,
        is_cut=unread or bool(walk.tree.unfinished),
        no_copy=limits.no_copy,
        python_blocks=blocks,
        faults=dict(walk.layouts.faults),
    )


def _count_waiting(walk: Walk, waiting: list[Waiting]) -> None:
    while waiting:
        alike, node = waiting.pop(), len(walk.tree.parents)
        walk.meet((Variable._make, [alike.name], [alike.items]), TOP)
        notes = walk.tree.note(node)
        notes.shared, notes.waits_at = (id(alike.shared), id(type(alike.shared))), alike.waits_at
        walk.finish()
        walk.absorb(alike.owners, node)


def _stacks(walk: Walk, surveyor: Surveyor, limits: Limits) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for inspector in () if limits.no_copy else surveyor.inspectors:
        found |= walk.layouts.faults.ask(inspector, dict, inspector.allocation_stacks) or {}
    return found


def _claims(walk: Walk, kept: Mapping[int, Node], stacks: Mapping[Any, Any]) -> Iterator[Claim]:
    @cache
    def nearest(node: int) -> Node:
        while node not in kept:
            node = walk.tree.parents[node]
        return kept[node]

    for buffer, role, node in walk.arrays.claims():
        buffer.made_by = buffer.made_by or stacks.get((buffer.device, buffer.address), ())
        yield Claim(buffer, buffer.size_bytes, part_role(role), nearest(node))
    for address, length, size, node in walk.objects.places:
        buffer = Buffer(device=HOST, address=address, size_bytes=length)
        yield Claim(buffer, size, "objects", nearest(node))


def _shapes(walk: Walk) -> Iterator[tuple[tuple[Step, ...], tuple[int, ...]]]:
    """Of the arrays in variables, and in short containers that variables name, as a batch is."""
    tree = walk.tree
    for node, (layout, parent) in enumerate(zip(tree.layouts, tree.parents, strict=True)):
        is_in_a_batch = tree.parents[parent] == TOP and 0 < tree.lengths[parent] <= _LONGEST_BATCH
        if layout and layout.read and layout.inspector and (parent == TOP or is_in_a_batch):
            ask, path = walk.layouts.faults.ask, tree.path(node)
            shape = ask(layout.inspector, tuple, layout.inspector.shape, tree.objects[node])
            if shape and isinstance(path[0], Variable) and path[0].is_users:
                yield path, tuple(map(int, shape))


def _from_elsewhere(walk: Walk, earlier: Lengths, *, seeks_garbage: bool) -> Lengths:
    """Garbage, generators, containers that get longer, and arrays that nothing else leads to."""
    others = unreachable.all_but(walk.seen)
    garbage = unreachable.garbage(others) if seeks_garbage else []
    generators, containers = unreachable.generators_and_containers(others)
    classes = dict(zip(map(id, map(type, others)), others, strict=True))
    of_arrays = {key for key, one in classes.items() if walk.layouts.of(one).kind is Kind.MEASURED}
    arrays = list(unreachable.of_types(others, of_arrays))
    # An inspector may let other threads run, and they crash if we hold a tuple that they build.
    others.clear()
    classes.clear()

    _count_garbage(walk, garbage)
    parts = [vars(part) for part in (walk, walk.tree, walk.arrays, walk.layouts)]
    own = {id(value) for part in parts for value in (part, *part.values())}
    by_id = {id(c): c for c in containers if id(c) not in walk.seen and id(c) not in own}
    lengths = _compared(by_id.values(), earlier)
    grown = filter(is_whole, map(by_id.__getitem__, lengths.grown))
    before = dict(zip(earlier.ids, earlier.lengths, strict=True))
    # A sample of what has just been found is enough to blame it, and the job may not last.
    for node in walk.measure_containers(grown, math.inf if earlier.grown else _FIRST_SIGHT_S):
        walk.tree.note(node).earlier_items = before.get(id(walk.tree.objects[node]))
    walk.meet((unnamed, count(), generators), TOP)
    walk.finish()
    walk.absorb(arrays, walk.tree.grow(TOP, Variable._make, UNNAMED))
    walk.finish_graphs()
    return lengths


def _compared(containers: Collection[Any], earlier: Lengths) -> Lengths:
    now = dict(zip(map(id, containers), map(unreachable.length_of, containers), strict=True))
    pairs = zip(earlier.ids, earlier.lengths, strict=True)
    gains = {key: gain for key, length in pairs if (gain := now.get(key, 0) - length) > 0}
    # Those that grow again come first, since they have been measured before.
    candidates = {*gains, *filter(now.__contains__, earlier.grown)}
    grown = heapq.nlargest(
        _MOST_GROWN, candidates, lambda key: (key in gains, key in earlier.grown, gains.get(key, 0))
    )
    ids = array("Q", sorted(now, key=now.__getitem__)[-_MOST_LENGTHS:])
    return Lengths(ids=ids, lengths=array("Q", map(now.__getitem__, ids)), grown=tuple(grown))


def _count_garbage(walk: Walk, garbage: list[object]) -> None:
    tree = walk.tree
    node = tree.grow(TOP, Variable._make, GARBAGE)
    layouts = Counter(map(walk.layouts.of, garbage))
    notes = tree.note(node)
    for layout in sorted(layouts, key=lambda layout: (layout.is_users, layouts[layout]))[-1:]:
        notes.item_type, tree.lengths[node] = layout.name, layouts[layout]
        notes.shared = (id(layout.cls), id(type(layout.cls))) if layout.is_users else None
    walk.absorb(garbage, node)
