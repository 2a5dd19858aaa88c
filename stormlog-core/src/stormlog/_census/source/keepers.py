"""Read from a library's source what would stop it from adding to a holder, or would empty that."""

import ast
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from stormlog._census.lines import LibraryCalls
from stormlog._census.source.syntax import Function, around, name_of, parsed
from stormlog._model.observations import Keeper
from stormlog._model.origins.packages import package_of, path_in_package

_REMOVING = {"clear", "discard", "pop", "popitem", "popleft", "remove"}
_NEW_CONTAINERS = {"OrderedDict", "defaultdict", "deque", "dict", "list", "set"}
# From a call that the user can make to the one that removes.
_MOST_HOPS = 2
_MOST_NAMED = 2


class _Defined(NamedTuple):
    file: str
    cls: str | None
    node: Function

    def __str__(self) -> str:
        if self.cls:
            return self.cls + ("()" if self.node.name == "__init__" else f".{self.node.name}()")
        path = path_in_package(self.file).removesuffix(".py")
        module = path.replace("\\", ".").replace("/", ".").removesuffix(".__init__")
        return f"{module}.{self.node.name}()"


def keeper_of(seen: Keeper, calls: LibraryCalls, names: Collection[str]) -> Keeper:
    """`names` are the attributes, keys and variables that lead to the holder."""
    own = [(each, at) for each, at, _ in calls if package_of(each) == seen.library.name]
    (file, line), trees = own[0], cache(parsed)
    defined = {each: list(_definitions(each, trees(each))) for each, _ in own}
    running = [
        each
        for file, at in own
        for each in defined[file]
        if each.node.lineno <= at <= (each.node.end_lineno or 0)
    ]
    if not running:
        return seen
    adder, entry, statements = running[0], running[-1], list(around(trees(file), line))
    used = {*names}.intersection(map(name_of, ast.walk(statements[-1])))
    # What the line does not mention may be any other container.
    emptying = [each for each in defined[file] if _empties(each.node, used or names)]
    everything = [each for in_a_file in defined.values() for each in in_a_file]
    # What replaces an item, or leads to the code that adds one, is no way out.
    adding = {*running, *_with_callers([adder], everything)}
    emptying = [each for each in emptying if each not in running]
    offered = (
        each
        for each in _with_callers(emptying, everything)
        if each[:2] == entry[:2] and each not in adding and not each.node.name.startswith("_")
    )
    makers = (
        e for e in everything if e.node.name == "__init__" and e.cls in (entry.cls, adder.cls)
    )
    return Keeper(
        library=seen.library,
        function=str(adder),
        setting=next(_settings(statements, line, [entry, *makers]), None),
        releases=tuple(dict.fromkeys(map(str, offered)))[:_MOST_NAMED],
        inner_releases=tuple(map(str, emptying))[:_MOST_NAMED],
        is_read=True,
    )


def _definitions(file: str, tree: ast.AST, cls: str | None = None) -> Iterator[_Defined]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, Function):
            yield _Defined(file, cls, node)
        elif isinstance(node, ast.stmt):
            yield from _definitions(
                file, node, node.name if isinstance(node, ast.ClassDef) else cls
            )


def _empties(function: Function, names: Collection[str]) -> bool:
    is_global = any(isinstance(each, ast.Global) for each in function.body)
    targets: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(target, method)) if method in _REMOVING:
                targets.append(target)
            case ast.Delete(deleted):
                targets += deleted
            case ast.Assign([target], value) if _is_empty(value) and function.name != "__init__":
                targets += [target] * isinstance(target, ast.Name if is_global else ast.Attribute)
    return any(name_of(target) in names for target in targets)


def _is_empty(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return name_of(value.func) in _NEW_CONTAINERS
    return ast.unparse(value) in ("[]", "{}")


def _with_callers(found: list[_Defined], everything: list[_Defined]) -> Iterator[_Defined]:
    yield from found
    for _ in range(_MOST_HOPS):
        wanted = {each.node.name for each in found}
        found = [each for each in everything if not wanted.isdisjoint(_called_by(each.node))]
        yield from found


def _called_by(function: Function) -> set[str | None]:
    return {name_of(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)}


def _settings(
    statements: list[ast.stmt], line: int, callable_: list[_Defined]
) -> Iterator[tuple[str, str]]:
    """The optional arguments that the conditions around a line are named after."""
    for branch in (each for each in reversed(statements) if isinstance(each, ast.If)):
        is_in_else = bool(branch.orelse) and line >= branch.orelse[0].lineno
        for name, needs in _conditions(branch.test, not is_in_else):
            # Any argument of a constructor may turn up in some condition.
            for each in callable_[:1] if needs is None else callable_:
                if name not in _optional_arguments(each.node):
                    continue
                yield name if needs is None else f"{name}={not needs}", str(each)


def _conditions(test: ast.expr, is_true: bool) -> Iterator[tuple[str, bool | None]]:
    """Each name, and what it must be for the test to come out so, if the test shows that."""
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value, is_true)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _conditions(test.operand, not is_true)
    else:
        for node in ast.walk(test):
            if name := name_of(node):
                yield name.lstrip("_"), is_true if node is test else None


def _optional_arguments(function: Function) -> set[str]:
    given = function.args
    return {each.arg for each in (*given.args[::-1][: len(given.defaults)], *given.kwonlyargs)}
