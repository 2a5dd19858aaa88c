"""Find the user's variables that no line will read again, and what deleting them would free."""

import dis
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from stormlog._base.text import MIB
from stormlog._census import frames
from stormlog._census.layouts import Kind, Variable, scope_of
from stormlog._census.roots import Root, Roots
from stormlog._census.tree import TOP, Node
from stormlog._census.walk import Walk
from stormlog._model.observations import Unused
from stormlog._model.source import ipython, locate

# Of all that a census found on the device. For less, a second walk is not worth its cost.
_LEAST_BYTES, _LEAST_SHARE = 16 * MIB, 0.05
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")


class _Finished(NamedTuple):
    frame: types.FrameType
    name: str
    value: object
    # Those that mention it.
    lines: set[int]


def unused_in(
    roots: Roots, first: Walk, nodes: Collection[Node], new_walk: Callable[[], Walk]
) -> Iterator[Unused]:
    """`nodes` are those of the walk `first`. A second one gives these variables what is left."""
    large = {node.identity for node in _large_variables(nodes)}
    groups = [
        group
        for frame in roots.frames_of_the_user()
        if not large.isdisjoint(map(id, _variables(frame).values()))
        if (group := _with_aliases(list(_finished(frame, first)), large))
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
        code, line = group[0].frame.f_code, max(max(each.lines) for each in group)
        yield Unused(
            variables=tuple(each.name for each in group),
            scope=f" in {scope_of(code)}" if frames.names_of(code) else "",
            last_use=locate(code.co_filename, line, code.co_name),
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
    code, variables = frame.f_code, _variables(frame)
    first_line = _first_line_to_come(code, frame.f_lasti)
    for name, lines in _mentions(code).items():
        is_over = max(lines) < first_line and name in variables
        if is_over and walk.layouts.of(variables[name]).kind in (Kind.OBJECT, Kind.MEASURED):
            yield _Finished(frame, name, variables[name], lines)


def _with_aliases(finished: list[_Finished], large: Collection[int]) -> list[_Finished]:
    """After `weights = checkpoint["model"]`, both have to go."""
    group = [each for each in finished if id(each.value) in large]
    for member in group:
        names = {each.name for each in group}
        group += (e for e in finished if e.name not in names and e.lines & member.lines)
    return group


def _without(roots: Iterable[Root], gone: Collection[tuple[int, str]]) -> Iterator[Root]:
    for namespace, (spell, keys, values) in roots:
        kept = {k: v for k, v in zip(keys, values, strict=False) if (id(namespace), k) not in gone}
        yield namespace, (spell, kept, kept.values())


def _with_lines(code: types.CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        yield instruction, (line := starts.get(instruction.offset) or line)


def _mentions(code: types.CodeType) -> dict[str, set[int]]:
    """A global that any function names may be read at any time, so it is left out."""
    found: dict[str, set[int]] = defaultdict(set)
    in_functions: set[str] = set()
    waiting = [(code, True)]
    for each, runs_here in waiting:
        for instruction, line in _with_lines(each):
            if type(inner := instruction.argval) is types.CodeType:
                waiting.append((inner, runs_here and inner.co_name in _RUN_AT_ONCE))
            kinds = ("_NAME", "_GLOBAL", "_FAST") if each is code else ("_NAME", "_GLOBAL")
            if any(kind in instruction.opname for kind in kinds):
                # From 3.13 one instruction may have two variables.
                for name in inner if type(inner) is tuple else [inner]:
                    found[name].add(line) if runs_here else in_functions.add(name)
    return {name: lines for name, lines in found.items() if name not in in_functions}


def _first_line_to_come(code: types.CodeType, offset: int) -> int:
    """The lowest that can run from here on, as in a loop. Handlers lie below what they guard."""
    instructions = list(_with_lines(code))
    places = {instruction.offset: place for place, (instruction, _) in enumerate(instructions)}
    waiting = [places[max((each for each in places if each <= offset), default=0)]]
    reached: set[int] = set()
    while waiting:
        if (place := waiting.pop()) in reached or place == len(instructions):
            continue
        reached.add(place)
        instruction = instructions[place][0]
        if instruction.opcode in _JUMPS:
            waiting.append(places[instruction.argval])
        if not instruction.opname.startswith((*_ENDS, *_ALWAYS_JUMPS)):
            waiting.append(place + 1)
    return min(instructions[place][1] for place in reached)
