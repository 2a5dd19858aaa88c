"""Find the user's variables that no line will read again, and what deleting them would free."""

import gc
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from stormlog._base.text import MIB
from stormlog._census import frames
from stormlog._census.last_uses import LastUse, last_uses
from stormlog._census.layouts import Kind, Variable, scope_of
from stormlog._census.roots import Root, Roots
from stormlog._census.tree import TOP, Node
from stormlog._census.walk import Walk
from stormlog._model.observations import Unused
from stormlog._model.source import ipython, locate

# Of all that a census found on the device. For less, a second walk is not worth its cost.
_LEAST_BYTES, _LEAST_SHARE = 16 * MIB, 0.05
_MOST_NEAR = 200


class _Finished(NamedTuple):
    frame: types.FrameType
    name: str
    value: object
    last: LastUse


def unused_in(
    roots: Roots, first: Walk, nodes: Collection[Node], new_walk: Callable[[], Walk]
) -> Iterator[Unused]:
    """`nodes` are those of the walk `first`. A second one gives these variables what is left."""
    large = {node.identity for node in _large_variables(nodes)}
    groups = [
        group
        for frame in roots.frames_of_the_user()
        if not large.isdisjoint(map(id, _variables(frame).values()))
        if (group := _with_aliases(list(_finished(frame, first)), large, first))
    ]
    if not groups:
        return
    walk = new_walk()
    gone = {(id(_namespace(each.frame)), each.name) for group in groups for each in group}
    for others in (roots.of_the_user, roots.of_library_frames):
        walk.start_at(_without(others(), gone))
        walk.finish()
    walk.finish_graphs()
    # What was not reached may share their memory.
    if walk.tree.unfinished:
        return
    for group in groups:
        node = walk.tree.grow(TOP, Variable, "")
        walk.meet((Variable, [each.name for each in group], [each.value for each in group]), node)
        walk.finish()
        walk.finish_graphs()
        tallies = [walk.tree.own_tally(n) for n in range(node, len(walk.tree.parents))]
        sizes: dict[str, int] = defaultdict(int)
        for tally in tallies:
            for (device, field), size in tally.items():
                sizes[device] += int(size) * (field == "bytes")
        code = group[0].frame.f_code
        yield Unused(
            variables=tuple(each.name for each in group),
            scope=f" in {scope_of(code)}" if frames.names_of(code) else "",
            last_use=locate(code.co_filename, max(e.last.line for e in group), code.co_name),
            done_line=max(each.last.done_line for each in group),
            bytes={device: size for device, size in sizes.items() if size >= _LEAST_BYTES},
        )
    walk.tree.objects.clear()


def _large_variables(nodes: Collection[Node]) -> Iterator[Node]:
    top = next(iter(nodes))
    for node in (each for each in nodes if each.parent is top):
        sizes = ((size, top.tally[key]) for key, size in node.tally.items() if key[1] == "bytes")
        if any(size >= max(_LEAST_BYTES, _LEAST_SHARE * whole) for size, whole in sizes):
            yield node


def _namespace(frame: types.FrameType) -> object:
    return frame if frames.names_of(frame.f_code) else frame.f_globals


def _variables(frame: types.FrameType) -> Mapping[str, object]:
    """Those that only this code can read. Another module's globals may be imported."""
    code = frame.f_code
    if code.co_name != "<module>":
        shared = {*code.co_cellvars, *code.co_freevars}
        return {name: v for name, v in frames.variables(frame).items() if name not in shared}
    # A notebook's next cell may use anything.
    is_script = dict.get(frame.f_globals, "__name__") == "__main__" and not ipython()
    return frame.f_globals if is_script else {}


def _finished(frame: types.FrameType, walk: Walk) -> Iterator[_Finished]:
    variables = _variables(frame)
    for name, last in last_uses(frame.f_code).items():
        is_over = last.done_line < (frame.f_lineno or 0) and name in variables
        if is_over and walk.layouts.of(variables[name]).kind in (Kind.OBJECT, Kind.MEASURED):
            yield _Finished(frame, name, variables[name], last)


def _with_aliases(finished: list[_Finished], large: Collection[int], walk: Walk) -> list[_Finished]:
    """After `weights = checkpoint["model"]`, both have to go."""
    wanted = {id(each.value) for each in finished}.intersection(large)
    return [each for each in finished if wanted and _leads_to(each.value, wanted, walk)]


def _leads_to(value: object, wanted: Collection[int], walk: Walk) -> bool:
    near = [value]
    for obj in islice(near, _MOST_NEAR):
        if id(obj) in wanted:
            return True
        if walk.layouts.of(obj).kind is Kind.OBJECT and len(near) < _MOST_NEAR:
            near += gc.get_referents(obj)
    return False


def _without(roots: Iterable[Root], gone: Collection[tuple[int, str]]) -> Iterator[Root]:
    for namespace, (spell, keys, values) in roots:
        kept = {k: v for k, v in zip(keys, values, strict=False) if (id(namespace), k) not in gone}
        yield namespace, (spell, kept, kept.values())
