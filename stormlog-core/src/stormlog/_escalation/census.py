"""Take a census: one walk over the job's objects, as far as it is asked to reach."""

import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import attrs

from stormlog._escalation import loose
from stormlog._escalation.layouts import Kind, Step, Variable
from stormlog._escalation.roots import Roots
from stormlog._escalation.tree import TOP, Extent, Node, add
from stormlog._escalation.turns import StoppedError, Turns
from stormlog._escalation.walk import Limits, Walk
from stormlog._inspectors import Inspector
from stormlog._originals import time

IN_THE_BACKGROUND = Limits(
    objects=300_000, per_variable=25_000, per_container=15_000, per_plain_container=1_000
)
ON_REQUEST = Limits(
    objects=600_000, per_variable=200_000, per_container=200_000, per_plain_container=50_000
)
ALL_GENERATIONS = (0, 1, 2)

GARBAGE = Variable("", "garbage")
UNNAMED = Variable("", "unnamed")

_NEWEST_OBJECTS = 12_000
_MOST_GROWN = 64
_NEW_TURN = True


@attrs.define(kw_only=True)
class Elsewhere:
    """Asks for what the user's names do not reach, too: garbage, and containers that get longer.

    A walk through the libraries takes seconds. To compare every container's length does not.
    """

    generations: Sequence[int] = ALL_GENERATIONS
    # At the last census, by id.
    lengths: dict[int, int] = attrs.field(factory=dict)
    grown: set[int] = attrs.field(factory=set)


@attrs.frozen(kw_only=True)
class Snapshot:
    time_s: float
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
            try:
                inspector.shield(code)
            except Exception as error:  # noqa: BLE001 - a plugin's code
                self.failed(inspector, error)
                raise StoppedError("its tracer could not be kept from a compiler") from None

    def native_advice(self) -> Iterator[str]:
        return filter(None, (inspector.native_advice() for inspector in self.inspectors))

    def take(
        self,
        rest: Callable[[float], object],
        limits: Limits = IN_THE_BACKGROUND,
        *,
        elsewhere: Elsewhere | None = None,
        carriers: Collection[tuple[Step, ...]] = (),
        unwound: Sequence[types.FrameType] = (),
    ) -> Snapshot:
        """From the user's globals, and from the locals of every running function."""
        with self._walking(rest, limits, unwound) as (walk, roots, run):
            time_s, blocks = time.monotonic(), sys.getallocatedblocks()
            run(_from_names(walk, roots, carriers))
            if elsewhere:
                run(_count_garbage(walk, elsewhere.generations))
                run(_from_elsewhere(walk, elsewhere))
            run(walk.tree.total())
            roles, orders = walk.arrays.by_role(), walk.arrays.graph_orders
        return Snapshot(
            time_s=time_s,
            nodes=walk.tree.pruned(),
            roles=roles,
            graph_orders=orders,
            is_cut=walk.is_cut,
            python_blocks=blocks,
        )

    def path_in_libraries(self, rest: Callable[[float], object], identity: int) -> Sequence[Step]:
        """The shortest way to an object from any module's globals, if there is one."""
        with self._walking(rest, IN_THE_BACKGROUND) as (walk, roots, run):
            walk.enters_libraries = True
            for stage in (walk.start_at(roots.of_library_modules()), walk.expand()):
                run(takewhile(lambda _: identity not in walk.seen, stage))
        identities = walk.tree.identities
        return walk.tree.path(identities.index(identity)) if identity in identities else ()

    @contextmanager
    def _walking(
        self,
        rest: Callable[[float], object],
        limits: Limits,
        unwound: Sequence[types.FrameType] = (),
    ) -> Iterator[tuple[Walk, Roots, Callable[[Iterator[bool | None]], None]]]:
        turns = Turns(self.is_busy, rest)

        def run(stage: Iterator[bool | None]) -> None:
            """A stage yields where the job may run, and `_NEW_TURN` before a step that is long."""
            for wants_new_turn in stage:
                if wants_new_turn or turns.is_over():
                    turns.next()
                    walk.let_go()

        with turns.taken():
            roots = Roots(unwound)
            walk = Walk(roots, self.inspectors, limits, self.failed, turns.secure)
            try:
                yield walk, roots, run
            finally:
                walk.close()


def _from_names(walk: Walk, roots: Roots, carriers: Collection[tuple[Step, ...]]) -> Iterator[None]:
    for group in (roots.of_the_user, roots.of_library_frames):
        yield
        # With no pause, since a frame that is held keeps its variables past its return.
        for _ in walk.start_at(group()):
            pass
        yield from walk.finish(carriers)


def _from_elsewhere(walk: Walk, elsewhere: Elsewhere) -> Iterator[bool | None]:
    lengths: dict[int, int] = {}
    for generation in elsewhere.generations:
        yield generation == ALL_GENERATIONS[-1] and _NEW_TURN
        _add_keepers(walk, generation, elsewhere, lengths)
    elsewhere.lengths = lengths
    yield from walk.finish()
    yield _NEW_TURN
    with loose.newest(elsewhere.generations, _NEWEST_OBJECTS) as found:
        arrays = (obj for obj in found if walk.layout_of(obj).kind is Kind.MEASURED)
        walk.add_unnamed(arrays, walk.tree.grow(TOP, UNNAMED, 0, None))
    yield from walk.finish()


def _add_keepers(
    walk: Walk, generation: int, elsewhere: Elsewhere, lengths: dict[int, int]
) -> None:
    generators, containers = loose.keepers([generation])
    own = {id(v) for part in (walk, walk.tree, walk.arrays) for v in vars(part).values()}
    others = {key: c for c in containers if (key := id(c)) not in walk.seen and key not in own}
    lengths.update(zip(others, map(len, others.values()), strict=True))
    for key, length in elsewhere.lengths.items():
        if lengths.get(key, 0) > length and len(elsewhere.grown) < _MOST_GROWN:
            elsewhere.grown.add(key)
    grown = [others[key] for key in elsewhere.grown if key in others]
    walk.add_unnamed([*generators, *filter(loose.is_whole, grown)])


def _count_garbage(walk: Walk, generations: Sequence[int]) -> Iterator[bool | None]:
    yield _NEW_TURN
    garbage = loose.garbage(generations, _NEWEST_OBJECTS + walk.own_objects, walk.seen)
    tree = walk.tree
    node = tree.grow(TOP, GARBAGE, 0, None)
    layouts = Counter(map(walk.layout_of, garbage))
    notes = tree.note(node)
    notes.garbage = True
    for layout in sorted(layouts, key=lambda layout: (layout.is_users, layouts[layout]))[-1:]:
        notes.item_type, tree.lengths[node] = layout.name, layouts[layout]
        notes.garbage_class = weakref.ref(layout.cls) if layout.is_users else None
    count = len(garbage)
    yield from walk.absorb(garbage, node)
    yield from walk.finish()
    if count > _NEWEST_OBJECTS / 2:
        yield _NEW_TURN
        # Older garbage is out of sight, so its growth shows only in the collector's own count.
        per_object = add({}, tree.own_tally(node), 1 / count)
        notes.extent = Extent(units=loose.population(generations), per_unit=per_object)
