"""Take a census: one walk over the job's objects, as far as it is asked to reach."""

import enum
import sys
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs

from stormlog._escalation import loose
from stormlog._escalation.layouts import Kind, Step, Variable
from stormlog._escalation.roots import Roots
from stormlog._escalation.tree import TOP, Extent, Node, add
from stormlog._escalation.turns import Turns
from stormlog._escalation.walk import Limits, Walk
from stormlog._inspectors import Inspector

IN_THE_BACKGROUND = Limits(
    objects=300_000, per_variable=25_000, per_container=15_000, per_plain_container=1_000
)
ON_REQUEST = Limits(
    objects=600_000, per_variable=200_000, per_container=200_000, per_plain_container=50_000
)

GARBAGE = Variable("", "garbage")
UNNAMED = Variable("", "unnamed")

_NEWEST_OBJECTS = 10_000
_LEAST_UNNAMED_ITEMS = 8
_NEW_TURN = True


class Reach(enum.IntEnum):
    """Each costs more than the one before, and includes it."""

    # The user's globals, and every running function's locals.
    NAMES = 0
    # Garbage in cycles, and the user's generators that only a `for` loop holds.
    LOOSE = 1
    # The libraries' globals, and new objects that nothing in Python holds.
    EVERYTHING = 2


@attrs.frozen(kw_only=True)
class Snapshot:
    time_s: float
    reach: Reach
    # Each after its parent.
    nodes: list[Node]
    roles: dict[str, dict[str, int]]
    graph_orders: Collection[int]
    is_cut: bool
    python_blocks: int


@attrs.frozen(kw_only=True)
class Surveyor:
    inspectors: Sequence[Inspector]
    failed: Callable[[Inspector, Exception], None]

    def is_busy(self) -> bool:
        return any(inspector.is_busy() for inspector in self.inspectors)

    def shield(self, code: types.CodeType) -> None:
        for inspector in self.inspectors:
            inspector.shield(code)

    def native_advice(self) -> Iterator[str]:
        return filter(None, (inspector.native_advice() for inspector in self.inspectors))

    def take(
        self,
        turns: Turns,
        reach: Reach,
        limits: Limits = IN_THE_BACKGROUND,
        *,
        carriers: Collection[tuple[Step, ...]] = (),
        generations: Sequence[int] = (0, 1, 2),
    ) -> Snapshot:
        with turns.taken():
            time_s, blocks, roots = time.monotonic(), sys.getallocatedblocks(), Roots()
            walk = Walk(roots, self.inspectors, limits, self.failed)
            try:
                for new_turn in _stages(walk, roots, reach, carriers, generations):
                    if new_turn or turns.is_over():
                        walk.let_go()
                        turns.next()
                        walk.let_go()
                roles, orders = walk.arrays.by_role(), walk.arrays.graph_orders
            finally:
                walk.close()
        return Snapshot(
            time_s=time_s,
            reach=reach,
            nodes=walk.tree.pruned(),
            roles=roles,
            graph_orders=orders,
            is_cut=walk.is_cut,
            python_blocks=blocks,
        )


def _stages(
    walk: Walk,
    roots: Roots,
    reach: Reach,
    carriers: Collection[tuple[Step, ...]],
    generations: Sequence[int],
) -> Iterator[bool | None]:
    """Yields wherever the job may run, and `_NEW_TURN` before a step that cannot be split."""
    # Frames are read without a pause, since one that is held keeps its variables past its return.
    for group in (roots.of_the_user, roots.of_library_frames):
        for _ in walk.start_at(group()):
            pass
        yield from walk.finish(carriers)
    if reach >= Reach.LOOSE:
        for generation in generations:
            yield generation == 2
            walk.add_unnamed(loose.generators(generation))
        yield from walk.finish()
        yield _NEW_TURN
        yield from _count_garbage(walk, generations)
    if reach >= Reach.EVERYTHING:
        walk.enters_libraries = True
        yield from walk.start_at(roots.of_library_modules())
        yield from walk.finish()
        yield _NEW_TURN
        yield from _count_unnamed(walk, generations)
    yield from walk.tree.total()


def _count_garbage(walk: Walk, generations: Sequence[int]) -> Iterator[None]:
    with loose.newest(generations, _NEWEST_OBJECTS, walk.seen) as found:
        garbage = loose.garbage_among(found)
    tree = walk.tree
    node = tree.grow(TOP, GARBAGE, 0, None)
    layouts = Counter(map(walk.layout_of, garbage))
    commonest = sorted(layouts, key=lambda layout: (layout.is_users, layouts[layout]))[-1:]
    notes = tree.note(node)
    notes.garbage = True
    for layout in commonest:
        notes.item_type, tree.lengths[node] = layout.name, layouts[layout]
        notes.garbage_class = weakref.ref(layout.cls) if layout.is_users else None
    count = len(garbage)
    yield from walk.absorb(garbage, node)
    yield from walk.finish()
    if count > _NEWEST_OBJECTS / 2:
        # Older garbage is out of sight, so its growth shows only in the collector's own count.
        per_object = add({}, tree.own_tally(node), 1 / count)
        notes.extent = Extent(units=loose.population(generations), per_unit=per_object)


def _count_unnamed(walk: Walk, generations: Sequence[int]) -> Iterator[None]:
    """Arrays and containers held by native code or an unfinished expression."""
    node = walk.tree.grow(TOP, UNNAMED, 0, None)
    with loose.newest(generations, _NEWEST_OBJECTS, walk.seen) as found:
        # Lists are what comprehensions and `list()` build. They go first, to claim their items.
        lists = (obj for obj in found if type(obj) is list and len(obj) > _LEAST_UNNAMED_ITEMS)
        own = {id(found), *map(id, vars(walk.tree).values())}
        walk.add_unnamed((obj for obj in lists if id(obj) not in own), node)
    yield from walk.finish()
    with loose.newest(generations, _NEWEST_OBJECTS, walk.seen) as found:
        walk.add_unnamed((obj for obj in found if walk.layout_of(obj).kind is Kind.MEASURED), node)
    yield from walk.finish()
