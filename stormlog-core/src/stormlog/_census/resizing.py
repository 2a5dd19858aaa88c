"""Find the lines that must not be traced on Python 3.10 and 3.11.

Under any trace or profile function, they take one more reference to an object whose C method is
called. NumPy counts the references in `array.resize(...)`, and would refuse.
"""

import dis
from types import CodeType, FrameType

from stormlog._model.source import lines_of


class ResizingLines:
    def __init__(self) -> None:
        self._lines: dict[CodeType, set[int | None]] = {}

    def __contains__(self, frame: FrameType) -> bool:
        code = frame.f_code
        if "resize" not in code.co_names:
            return False
        if code not in self._lines:
            self._lines[code] = _lines_of(code)
        return frame.f_lineno in self._lines[code]


def resizes_in_place(file: str) -> bool:
    """Whether a source file has such a line."""
    source = "".join(lines_of(file))
    try:
        codes = [compile(source, file, "exec", dont_inherit=True)] if ".resize(" in source else []
    except (SyntaxError, ValueError):
        return True
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return any(map(_lines_of, codes))


def _lines_of(code: CodeType) -> set[int | None]:
    steps = list(dis.get_instructions(code))
    offsets = [
        step.offset
        for index, first in enumerate(steps)
        if (first.opname, first.argval) == ("LOAD_METHOD", "resize")
        if not _has_other_keywords(call := _call_if_in_place(steps[index:]), code)
        for step in call
    ]
    return {line for start, end, line in code.co_lines() for at in offsets if start <= at < end}


def _call_if_in_place(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """An array's returns nothing, so a result that is used is an image's."""
    depth = 0
    for count, step in enumerate(steps[1:], 2):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname == "POP_TOP" and depth >= -1:
            # A branch among the arguments has hidden the call.
            return steps[:count]
        if depth < 0:
            return steps[:count] if steps[count].opname == "POP_TOP" else []
    return []


def _has_other_keywords(call: list[dis.Instruction], code: CodeType) -> bool:
    """Than an array's has. HDF5's data sets are resized along an `axis`."""
    named = (code.co_consts[step.arg or 0] for step in call[-3:] if step.opname == "KW_NAMES")
    return any(names != ("refcheck",) for names in named)
