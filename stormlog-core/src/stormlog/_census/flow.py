"""Read from a function's bytecode where it names its variables, and which lines are to come."""

import dis
import types
from collections import defaultdict
from collections.abc import Iterator

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")


def _with_lines(code: types.CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        yield instruction, (line := starts.get(instruction.offset) or line)


def last_mentions(code: types.CodeType) -> dict[str, int]:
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
    return {name: max(lines) for name, lines in found.items() if name not in in_functions}


class Flow:
    """Which lines can still run. Handlers are left out, since they lie below what they guard."""

    def __init__(self, code: types.CodeType) -> None:
        self._steps = list(_with_lines(code))
        self._places = {each.offset: place for place, (each, _) in enumerate(self._steps)}

    def first_line_to_come(self, offset: int) -> int:
        """The lowest from here on, which in a loop is the loop's first."""
        waiting = [self._places[max((each for each in self._places if each <= offset), default=0)]]
        reached: set[int] = set()
        while waiting:
            if (place := waiting.pop()) in reached or place == len(self._steps):
                continue
            reached.add(place)
            instruction = self._steps[place][0]
            if instruction.opcode in _JUMPS:
                waiting.append(self._places[instruction.argval])
            if not instruction.opname.startswith((*_ENDS, *_ALWAYS_JUMPS)):
                waiting.append(place + 1)
        return min(self._steps[place][1] for place in reached)

    def first_line_past(self, line: int) -> int:
        """The first from which the job never comes back to `line`."""
        starts = {each: step.offset for step, each in reversed(self._steps) if each > line}
        past = (each for each in sorted(starts) if self.first_line_to_come(starts[each]) > line)
        return next(past, line + 1)
