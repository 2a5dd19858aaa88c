"""Names that load on first use, and what to install for those that cannot."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec, resolve_name
from itertools import pairwise
from types import CodeType
from typing import Any

# A package: what people call it, and the extra that brings it.
_EXTRAS = {
    "torch": ("PyTorch", "torch"),
    "jax": ("JAX", "jax"),
    "tensorflow": ("TensorFlow", "tf"),
    "matplotlib": ("Matplotlib", "viz"),
    "plotly": ("Plotly", "viz"),
    "jinja2": ("Jinja", "viz"),
    "prometheus_client": ("prometheus_client", "prometheus"),
    "textual": ("Textual", "top"),
    "pyarrow": ("PyArrow", "parquet"),
}
# The plugins with public names, and the extra of each.
_PLUGINS = {f"stormlog.{name}": _EXTRAS[name] for name in ("torch", "jax", "tensorflow")}

# The job's Python imported us at its start, without being asked.
is_guest = False


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        spec = find_spec(package)
    except ImportError:
        return False
    # A bare folder of that name is found too, as a package with no origin.
    return bool(spec and spec.origin)


def check_installed(package: str, *companions: str) -> None:
    """A framework is of no use without our plugin for it. `companions` are of the same extra."""
    title, extra = _EXTRAS[package]
    if (plugin := f"stormlog.{package}") in _PLUGINS and not is_installed(plugin):
        raise _missing(plugin)
    if absent := [each for each in (package, *companions) if not is_installed(each)]:
        in_a_clone = f', or in a clone `pip install ".[{extra}]"`'
        remedy = f"Run `pip install {' '.join(absent)}`{in_a_clone}."
        titles = " and ".join(_EXTRAS.get(each, (title,))[0] for each in absent)
        raise ModuleNotFoundError(f"This needs {titles}. {remedy}", name=absent[0])


def _missing(plugin: str) -> ModuleNotFoundError:
    title, extra = _PLUGINS[plugin]
    remedy = f"In a clone of Stormlog, run `pip install ./stormlog-{extra}`."
    return ModuleNotFoundError(f"This needs {title} and its plugin. {remedy}", name=plugin)


class _MissingPlugins:
    """The last of the finders, so it is asked only for what no other has."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # Only an import fails. Whoever just asks `importlib.util.find_spec` must still get None.
        if name in _PLUGINS and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise _missing(name)


def explain_missing_plugins(folders: Sequence[str]) -> None:
    """Make `import stormlog.jax` say what to install, if none of our `folders` has it."""
    parts = [plugin.rpartition(".")[2] for plugin in _PLUGINS]
    is_whole = all(any(os.path.isdir(os.path.join(f, part)) for f in folders) for part in parts)
    if not is_whole and _MissingPlugins not in sys.meta_path:
        sys.meta_path.append(_MissingPlugins)


def require(module: str) -> Any:
    """Import a module of an optional package, or say how to install that."""
    check_installed(module.removeprefix("stormlog.").partition(".")[0])
    return importlib.import_module(module)


def lazy_imports(
    namespace: dict[str, Any], *, needs: Mapping[str, str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make each `from ... import` under `if TYPE_CHECKING:` happen when its name is first used.

    Write `__getattr__, __dir__ = lazy_imports(globals())` at the top level of a module that has an
    `__all__`. `needs` gives, for a name, the framework without which it cannot be imported.
    """
    code, module, needs = sys._getframe(1).f_code, namespace["__name__"], needs or {}

    def __getattr__(name: str) -> Any:
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and (origin := _imports_in(code, namespace["__package__"]).get(name)):
            if name in needs:
                check_installed(needs[name])
            return namespace.setdefault(name, _imported(*origin))
        # So that `import stormlog` is enough for `stormlog.jax.estimate`.
        if is_public and "__path__" in namespace and is_installed(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        if _reads_every_module(sys._getframe(1).f_globals):
            return [name for name in namespace["__all__"] if name in namespace]
        return [
            name
            for name in namespace["__all__"]
            if name not in needs or all(map(is_installed, (needs[name], f"stormlog.{needs[name]}")))
        ]

    return __getattr__, __dir__


@cache
def _imports_in(code: CodeType, package: str | None) -> dict[str, tuple[str, str]]:
    """For each name that a module's `from ... import` binds: which name of which module it is."""
    import dis

    found, module, constants = {}, "", [0, 0]
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for step, following in pairwise(steps):
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            # Before it come the count of leading dots, and the names.
            module = resolve_name("." * constants[-2] + step.argval, package)
        elif step.opname == "IMPORT_FROM":
            found[following.argval] = module, step.argval
    return found


def _imported(module: str, name: str) -> Any:
    plugin = ".".join(module.split(".")[:2])
    if plugin not in _PLUGINS or is_installed(plugin):
        return getattr(importlib.import_module(module), name)

    # A program may import more names than it uses, so only a call fails.
    def refuse(*args: object, **kwargs: object) -> None:
        raise _missing(plugin)

    return type(name, (), {"__new__": refuse})


def _reads_every_module(caller: Mapping[str, Any]) -> bool:
    """Whether `dir` was called by code that would go on to load every name, and each framework."""
    is_unaware = is_guest and "stormlog" not in caller and "IPython" not in sys.modules
    return is_unaware or str(caller.get("__name__")).startswith("freezegun")


def loaded(module: str, name: str) -> Any:
    """A name from a module that the job has imported, at least that far. It imports nothing."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
