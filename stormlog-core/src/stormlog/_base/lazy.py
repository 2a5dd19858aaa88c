"""Names that load on first use, and what to install for those that cannot."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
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
# Whoever wants a callback for one of these has it already, so they have no extra.
_TRAINERS = {
    "keras": ("Keras", None),
    "lightning": ("Lightning", None),
    "pytorch_lightning": ("Lightning", None),
    "transformers": ("Transformers", None),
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
    title, extra = _EXTRAS.get(package) or _TRAINERS[package]
    if (plugin := f"stormlog.{package}") in _PLUGINS and not is_installed(plugin):
        raise _missing(plugin)
    if absent := [each for each in (package, *companions) if not is_installed(each)]:
        in_a_clone = f', or in a clone `pip install ".[{extra}]"`' if extra else ""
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


def loader(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. A name's home is "module" or "module:name", in `package`."""

    def load(name: str) -> Any:
        if name not in homes:
            # 0.4's modules import each other, so programs reach some that they never imported.
            if name.isidentifier() and name[0] != "_" and is_installed(f"{package}.{name}"):
                return importlib.import_module(f"{package}.{name}")
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, _, original = homes[name].partition(":")
        value = getattr(importlib.import_module(f"{package}.{module}"), original or name)
        setattr(sys.modules[package], name, value)
        return value

    return load


def listed(names: list[str]) -> list[str]:
    """For a package's `__dir__`. Code that reads all of every module would load each framework."""
    package, asker = sys._getframe(1).f_globals, sys._getframe(1).f_back
    known = asker.f_globals if asker else {}
    is_sweep = str(known.get("__name__")).startswith("freezegun") or (
        is_guest and "stormlog" not in known and "IPython" not in sys.modules
    )
    return [name for name in names if name in package] if is_sweep else names


def loaded(module: str, name: str) -> Any:
    """A name from a module that the job has imported, at least that far. It imports nothing."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
