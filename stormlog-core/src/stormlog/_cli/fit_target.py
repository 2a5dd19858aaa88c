"""Load the function that `stormlog fit` is given, and find the estimator for it."""

import ast
import difflib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from stormlog._base.errors import StormlogError, describe
from stormlog._model.estimator import Estimator, cannot_estimate
from stormlog._model.source import is_user_file
from stormlog._plugins.discovery import discover


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise StormlogError(f"{target!r} is not FILE.py:FUNCTION, such as train.py:step.")
    if not Path(file).is_file():
        raise StormlogError(f"There is no file {file}.")
    return Path(file).absolute(), name


def load_function(file: Path, name: str) -> Callable[..., object]:
    """Import the file as `python FILE` would run it, but not as `__main__`."""
    module = ModuleType(file.stem if file.stem not in sys.modules else f"{file.stem}_")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(file.parent))
    sys.argv = [str(file)]
    try:
        code = compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise StormlogError(f"Cannot read {file.name}: {describe(error)}") from error
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise cannot_estimate(error, f"importing it raised {describe(error)}") from error
    function: object = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        near = difflib.get_close_matches(name, defined) or defined
        hint = f" It has {', '.join(near)}." if near else ""
        raise StormlogError(f"{file.name} has no function {name}.{hint}")
    return function


def check_parameters(function: Callable[..., object], name: str, given: Collection[str]) -> None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := [key for key in given if key not in named]):
        raise StormlogError(
            f"{name} has no parameter {unknown[0]}. It takes {', '.join(named) or 'none by name'}."
        )
    for p in parameters:
        if p.name in named and p.name not in given and p.default is p.empty:
            raise StormlogError(f"{name} also needs {p.name}. Add --set {p.name}=VALUE.")


def installed_estimators(framework: str | None) -> list[Estimator]:
    found = [e for plugin in discover() for e in plugin.gather("stormlog_estimators", Estimator)]
    if not found:
        raise StormlogError("No plugin can make estimates. See `stormlog plugins`.")
    chosen = [estimator for estimator in found if framework in (None, estimator.name)]
    if not chosen:
        raise StormlogError(f"There is no framework {framework}. Choose from {_names(found)}.")
    return chosen


def choose(estimators: Sequence[Estimator], file: Path) -> Estimator:
    """Go by the file's imports, then by those of the user's other modules, then by all."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    own = [Path(name) for name in files if isinstance(name, str) and is_user_file(name)]
    matching = estimators
    for packages in (imported_by([file]), imported_by(own), sys.modules):
        if len(matching) > 1:
            imported = set(packages)
            matching = [e for e in matching if imported.intersection(e.packages)] or matching
            if matching is not estimators:
                break
    if len(matching) > 1:
        raise StormlogError(
            f"Cannot tell which framework {file.name} is for."
            f" Add --framework with one of {_names(matching)}."
        )
    return matching[0]


def imported_by(files: Iterable[Path]) -> Iterator[str]:
    """The top-level packages that the files' import statements name."""
    for file in files:
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _names(estimators: Sequence[Estimator]) -> str:
    return ", ".join(sorted(estimator.name for estimator in estimators))
