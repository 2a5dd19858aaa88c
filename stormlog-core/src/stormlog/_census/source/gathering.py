"""Read from the user's source whether a loop gathers a holder's items for later code to use."""

import ast
import re
from collections.abc import Iterator

from stormlog._census.source.syntax import Function, around, name_of, parsed
from stormlog._model.observations import Gathering
from stormlog._model.records import Location
from stormlog._model.source import locate

_READS = re.compile(r"(?i)_?(?:im)?(?:read|load)\w*|open|fromfile|genfromtxt")
# They give back the same data in another form.
_CONVERTS = re.compile(r"(?:as_?)?(?:array|tensor)|from_numpy|DataFrame|dict|list|tuple")
_ADDS = {"add", "append", "extend", "setdefault", "update"}
_ONLY_TELLS = {"len", "print"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_MOST_HOPS = 6


def gathering_at(location: Location, name: str | None) -> Gathering | None:
    """`name` is the holder's last, and None for the result of a comprehension."""
    module = parsed(location.file)
    statements = list(around(module, location.line))
    scope: ast.AST = module
    for index, statement in reversed(list(enumerate(statements))):
        if isinstance(statement, Function):
            scope, statements = statement, statements[index + 1 :]
            break
    if not statements or any(isinstance(each, ast.While) for each in statements):
        return None
    if name is None:
        return _by_a_comprehension(statements[-1], location)
    loop = next((each for each in statements if isinstance(each, ast.For)), None)
    added = loop and next(_added(statements[-1], name), None)
    if not (loop and added):
        return None
    holder, items = added
    # Any method may use an attribute, but only later lines a variable.
    is_attribute = any(isinstance(node, ast.Attribute) for node in ast.walk(holder))
    uses = _uses(module if is_attribute else scope, name)
    later = (n for n in uses if n > (loop.end_lineno or 0) or (is_attribute and n < loop.lineno))
    line, reader = next(later, None), _reader(items, loop)
    if line:
        return Gathering(used_at=locate(location.file, line), read_by=reader)
    # A data set's class may be used from any other file.
    is_built = isinstance(scope, Function) and scope.name == "__init__" and is_attribute
    return Gathering(used_at=location, read_by=reader) if reader and is_built else None


def _by_a_comprehension(statement: ast.stmt, location: Location) -> Gathering | None:
    found = next((n for n in ast.walk(statement) if isinstance(n, _COMPREHENSIONS)), None)
    if found is None or not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return):
        return None
    item = found.value if isinstance(found, ast.DictComp) else found.elt
    reader = _reader([item], found)
    # Nothing shows what the result is for, so only its origin can speak for it.
    return Gathering(used_at=location, read_by=reader) if reader else None


def _added(statement: ast.stmt, name: str) -> Iterator[tuple[ast.expr, list[ast.expr]]]:
    """The holder as it is written, and what the statement puts into it."""
    if isinstance(statement, ast.AugAssign) and name_of(statement.target) == name:
        yield statement.target, [statement.value]
    for target in statement.targets if isinstance(statement, ast.Assign) else ():
        if isinstance(target, ast.Subscript) and name_of(target) == name:
            yield target.value, [statement.value]  # type: ignore[attr-defined]
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(holder, method), items) if method in _ADDS:
                yield from [(holder, items)] if name_of(holder) == name else ()


def _uses(node: ast.AST, name: str) -> Iterator[int]:
    """The lines that read its items. To count or print them, or to take just one, is no use."""
    match node:
        case ast.Call(ast.Name(function), arguments) if function in _ONLY_TELLS:
            if function == "len" or all(name_of(each) for each in arguments):
                return
        case ast.Subscript(value, ast.Constant(int()) | ast.UnaryOp()) if name_of(value) == name:
            return
        case ast.Attribute(_, method) if method in (*_ADDS, "clear"):
            return
        case ast.Name(found, ast.Load()) | ast.Attribute(_, found, ast.Load()) if found == name:
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _uses(child, name)


def _reader(values: list[ast.expr], loop: ast.AST) -> str | None:
    """The call that reads, if the values come from one with nothing computed in between."""
    assigned = {
        target.id: node.value
        for node in ast.walk(loop)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for _ in range(_MOST_HOPS):
        for value in values:
            if isinstance(value, ast.Call) and _READS.fullmatch(name_of(value.func) or ""):
                return name_of(value.func)
        values = [source for value in values for source in _sources(value, assigned)]
    return None


def _sources(value: ast.expr, assigned: dict[str, ast.expr]) -> list[ast.expr]:
    match value:
        case ast.Name(name) if name in assigned:
            return [assigned[name]]
        case ast.Call(function, arguments) if _CONVERTS.fullmatch(name_of(function) or ""):
            return arguments[:1]
        case ast.Call(ast.Attribute(inner)) | ast.Attribute(inner) | ast.Subscript(inner):
            return [inner]
        case ast.BinOp(left):
            return [left]
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            return parts
    return []
