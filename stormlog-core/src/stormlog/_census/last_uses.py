"""Read from a running function's source where it is done with each of its variables."""

import ast
import types
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from stormlog._model.source import lines_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# What these name may be read at any later time.
_DEFERRED = (*_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)

# The statements around a name, outermost first, each with the block that it stands in.
_Path = tuple[tuple[ast.stmt, int], ...]


class LastUse(NamedTuple):
    line: int
    # The last line of the statement after which the variable can be deleted.
    done_line: int


def last_uses(code: types.CodeType) -> dict[str, LastUse]:
    scope = _scope(code)
    mentions: dict[str, list[tuple[int, _Path]]] = defaultdict(list)
    deferred: set[str] = set()
    for name, path in _names(scope, ()) if scope else ():
        if path:
            mentions[name.id].append((name.lineno, path))
        else:
            deferred.add(name.id)
    return {name: _last(each) for name, each in mentions.items() if name not in deferred}


def _scope(code: types.CodeType) -> ast.AST | None:
    with suppress(SyntaxError, ValueError, RecursionError):
        module = ast.parse("".join(lines_of(code.co_filename)))
        if code.co_name == "<module>":
            return module
        for node in ast.walk(module):
            if isinstance(node, _FUNCTIONS) and node.name == code.co_name:
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first_line == code.co_firstlineno:
                    return node
    return None


def _names(node: ast.AST, path: _Path) -> Iterator[tuple[ast.Name, _Path]]:
    """A name whose use is deferred has no path."""
    for _, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.Name):
                yield child, path
            elif isinstance(child, _DEFERRED):
                yield from ((each, ()) for each in ast.walk(child) if isinstance(each, ast.Name))
            elif isinstance(child, ast.AST):
                # The body of a `with` runs whenever the block around it does.
                block = path[-1][1] if isinstance(node, ast.With) else id(value)
                is_statement = isinstance(child, ast.stmt)
                yield from _names(child, (*path, (child, block)) if is_statement else path)  # type: ignore[arg-type]


def _last(mentions: list[tuple[int, _Path]]) -> LastUse:
    """After any loop around the last use, and after any branch that the first is not in."""
    line, path = max(mentions, key=lambda mention: mention[0])
    blocks = {block for _, block in min(mentions, key=lambda mention: mention[0])[1]}
    statement = path[0][0]
    for inner, block in path[1:]:
        if isinstance(statement, _LOOPS) or block not in blocks:
            break
        statement = inner
    return LastUse(line, statement.end_lineno or line)
