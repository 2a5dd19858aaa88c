"""Read a traced program: its constants, its residuals and its loops."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend import core
from stormlog.jax._stack import size_of
from stormlog.plugin import Location, Part, is_user_file, locate

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def type_of(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def line_of(source_info: Any) -> Location | None:
    for frame in source_info.traceback.frames if source_info.traceback else ():
        if is_user_file(frame.file_name):
            return locate(frame.file_name, frame.line_num, frame.function_name)
    return None


def grouped(parts: Iterable[Part]) -> list[Part]:
    """Largest first, with the like arrays of one line added up."""
    sums = [
        Part(
            name=part.name if count == 1 else f"{count:,} x {part.name}",
            bytes=part.bytes * count,
            location=part.location,
        )
        for part, count in Counter(parts).items()
    ]
    return sorted(sums, key=lambda part: -part.bytes)


def programs_in(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def equations_in(program: Any) -> Iterator[Any]:
    """At every depth."""
    for equation in program.eqns:
        yield equation
        for inner in programs_in(equation):
            yield from equations_in(inner)


def _open(program: Any) -> Any:
    return program.jaxpr if isinstance(program, core.ClosedJaxpr) else program


def constants(program: Any) -> list[Part]:
    """The arrays that are compiled in, each with the line that first uses it."""
    found: dict[int, Part] = {}
    for each in (program, *(p for e in equations_in(program) for p in programs_in(e))):
        values = dict(zip(_open(each).constvars, getattr(each, "consts", ()), strict=False))
        for equation in each.eqns:
            for atom in equation.invars:
                value = atom.val if isinstance(atom, core.Literal) else values.get(atom)
                if getattr(value, "shape", ()) and id(value) not in found:
                    where = line_of(equation.source_info)
                    found[id(value)] = Part(
                        name=type_of(atom.aval), bytes=size_of(atom.aval), location=where
                    )
    return grouped(found.values())


def residuals(program: Any) -> list[Part]:
    """What a forward pass makes and a backward pass reads. Arguments are not among them."""
    return grouped(_residuals(_open(program)))


def _residuals(program: Any) -> Iterator[Part]:
    makers: dict[Any, tuple[Any, int]] = {}
    for equation in program.eqns:
        depth = _backward_depth(equation)
        for atom in equation.invars:
            if isinstance(atom, core.Literal) or atom not in makers:
                continue
            maker, maker_depth = makers[atom]
            if maker_depth < depth:
                del makers[atom]
                operation, where = _origin(maker, maker.outvars.index(atom))
                if (size := size_of(atom.aval)) and atom.aval.shape:
                    name = f"{type_of(atom.aval)} from {operation}"
                    yield Part(name=name, bytes=size, location=where)
        makers |= dict.fromkeys(equation.outvars, (equation, depth))
        # What a backward pass recomputes is not kept.
        for inner in () if depth else programs_in(equation):
            yield from _residuals(_open(inner))


def differentiates(program: Any) -> bool:
    return any(map(_backward_depth, equations_in(program)))


def _backward_depth(equation: Any) -> int:
    scopes = equation.source_info.name_stack.stack
    return sum(
        type(scope).__name__ == "Transform" and scope.name == "transpose" for scope in scopes
    )


def _origin(equation: Any, index: int) -> tuple[str, Location | None]:
    """The operation and the line that made an output, looking inside calls and loops."""
    name, where = (
        equation.params.get("name", equation.primitive.name),
        line_of(equation.source_info),
    )
    for inner in map(_open, programs_in(equation)):
        # JAX traces a function of its own once, so its lines are those of the first call.
        is_jaxs = _JAX_FOLDER in (getattr(inner.debug_info, "func_src_info", None) or "")
        if len(inner.outvars) != len(equation.outvars) or (is_jaxs and "name" in equation.params):
            continue
        for maker in inner.eqns:
            for place, output in enumerate(maker.outvars):
                if output is inner.outvars[index]:
                    name, inner_where = _origin(maker, place)
                    return name, inner_where or where
    return str(name), where


def loop_factor(program: Any) -> float:
    """XLA counts a loop's body once. This many times as much work is done."""
    once = _work(program, repeat=False)
    return _work(program, repeat=True) / once if once else 1.0


def _work(program: Any, *, repeat: bool) -> int:
    total = 0
    for equation in program.eqns:
        name, settings = equation.primitive.name, equation.params
        inner = [_work(each, repeat=repeat) for each in programs_in(equation)]
        outputs = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        if name == "scan":
            length = settings["length"]
            total += sum(inner) * (length if repeat else min(settings["unroll"] or length, length))
        elif inner:
            total += max(inner) if name == "cond" else sum(inner)
        elif name == "dot_general":
            (contracted, _), _ = settings["dimension_numbers"]
            total += 2 * outputs * math.prod(equation.invars[0].aval.shape[i] for i in contracted)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval.shape
            features = kernel[settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * outputs * math.prod(kernel) // max(features, 1)
        else:
            total += outputs
    return total
