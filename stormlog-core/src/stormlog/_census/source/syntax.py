"""Small questions about a file's syntax tree."""

import ast
from collections.abc import Iterator

from stormlog._model.source import lines_of

Function = ast.FunctionDef | ast.AsyncFunctionDef


def parsed(file: str) -> ast.Module:
    """It is empty if the file cannot be read."""
    try:
        return ast.parse("".join(lines_of(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def around(tree: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The statements that span a line, outermost first."""
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.stmt):
            yield from () if isinstance(child, ast.expr) else around(child, line)
        elif child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from around(child, line)


def name_of(node: ast.AST) -> str | None:
    """The last name in `self.cache`, `cache` or `cache[key]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None
