"""Recompile a script's loops so that a `Pace` can end them, and bring their periodic work forward.

`for x in xs` asks `pace.loop`, as does `while`, and `step % n == 0` asks `pace.remainder`.
"""

import ast
import builtins
import contextlib
import re
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from stormlog.plugin import is_user_file, patched
from stormlog.torch._estimate.pace import Pace

_PACE = "__stormlog_pace__"
# The modules in which libraries keep their training loops.
_TRAINERS = re.compile(
    r"transformers\.trainer(_callback)?|accelerate\.accelerator"
    r"|(lightning\.pytorch|pytorch_lightning)\.loops\.\w+_loop"
)
_COMPILERS = re.compile(r"jit\b|vectorize\b|numba")


@contextlib.contextmanager
def paced_by(pace: Pace) -> Iterator[None]:
    """Holds for the modules that are imported from now on. Nothing is written to a cache."""
    get_code = SourceFileLoader.get_code

    def get_paced_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not (is_user_file(loader.path) or _TRAINERS.fullmatch(name)):
            return get_code(loader, name)
        tree = ast.parse(loader.get_data(loader.path), loader.path)
        tree = ast.fix_missing_locations(_Pacer(loader.path, _mapped(tree)).visit(tree))
        code: CodeType = compile(tree, loader.path, "exec", dont_inherit=True)
        return code

    setattr(builtins, _PACE, pace)
    with patched(SourceFileLoader, "get_code", get_paced_code):
        yield


class _Pacer(ast.NodeTransformer):
    def __init__(self, file: str, mapped: set[str]) -> None:
        self._file, self._mapped = file, mapped

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Numba compiles a function's code, and Datasets finds its cache by a hash of it."""
        is_compiled = any(_COMPILERS.search(ast.unparse(each)) for each in node.decorator_list)
        return node if is_compiled or node.name in self._mapped else self.generic_visit(node)

    def _ask(self, method: str, node: Any, *args: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(_PACE, ast.Load()), method, ast.Load())
        site = ast.Constant((self._file, node.lineno, node.col_offset))  # type: ignore[arg-type]
        return ast.copy_location(ast.Call(function, [site, *args], []), node)

    def visit_For(self, node: ast.For) -> ast.AST:
        inside = [each for statement in node.body for each in ast.walk(statement)]
        hints = ast.Constant(_only_accumulates(inside)), _compared_with(node.target, inside)
        self.generic_visit(node)
        # A generator's consumer counts on all of its items.
        if not _yields(inside):
            node.iter = self._ask("loop", node.iter, node.iter, *hints)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        if node.orelse or _yields(list(ast.walk(node))):
            return self.generic_visit(node)
        test = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        rounds = ast.Attribute(ast.Name(_PACE, ast.Load()), "endless", ast.Load())
        loop = ast.For(ast.Tuple([], ast.Store()), rounds, [test, *node.body], [], None)
        for made in (loop, rounds, test):
            ast.copy_location(made, node.test)
        return self.visit_For(loop)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        wanted = node.comparators[0]
        if isinstance(node.ops[0], ast.Eq | ast.NotEq) and _is_plain(wanted):
            node.left = self._periodic(node.left, wanted)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = self._periodic(node.operand, ast.Constant(0))
        return node

    def _periodic(self, node: ast.expr, wanted: ast.expr) -> ast.expr:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return self._ask("remainder", node, node.left, node.right, wanted)
        return node


def _mapped(tree: ast.AST) -> set[str]:
    """The functions that are given to a `map` or `filter` method."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    given = (call.args[0] for call in calls if getattr(call.func, "attr", "") in ("map", "filter"))
    return {node.id for node in given if isinstance(node, ast.Name)}


def _yields(nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


def _only_accumulates(nodes: list[ast.AST]) -> bool:
    """Whether the body calls `backward`, and leaves the optimizer's step to a later line."""
    functions = (node.func for node in nodes if isinstance(node, ast.Call))
    called = " ".join(getattr(f, "attr", None) or getattr(f, "id", "") for f in functions)
    return "backward" in called and not re.search("step|optim|update", called)


def _is_plain(node: ast.expr) -> bool:
    """Whether it can be evaluated once more, or elsewhere."""
    return not any(
        isinstance(each, ast.Call | ast.NamedExpr | ast.Await) for each in ast.walk(node)
    )


def _compared_with(target: ast.expr, nodes: list[ast.AST]) -> ast.expr:
    """A tuple with a function for the other side of each test such as `epoch == args.unfreeze`."""
    functions, name = [], getattr(target, "id", None)
    for test in (node for node in nodes if isinstance(node, ast.Compare)):
        sides = test.left, *test.comparators
        others = [side for side in sides if getattr(side, "id", "") != name]
        if len(others) < len(sides):
            is_equal = isinstance(test.ops[0], ast.Eq) and others and _is_plain(others[0])
            functions.append(f"lambda: ({ast.unparse(others[0]) if is_equal else None}),")
    return ast.parse(f"({''.join(functions)})", mode="eval").body
