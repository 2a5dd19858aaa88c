"""Names that load on first use, and what to install for those that cannot."""

import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

# A package: what people call it, and the extra that brings it.
_EXTRAS = {
    "torch": ("PyTorch", "torch"),
    "jax": ("JAX", "jax"),
    "tensorflow": ("TensorFlow", "tf"),
    "matplotlib": ("Matplotlib", "viz"),
    "plotly": ("Plotly", "viz"),
    "prometheus_client": ("prometheus_client", "prometheus"),
    "pyarrow": ("PyArrow", "parquet"),
}


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        spec = find_spec(package)
    except ImportError:
        return False
    # A bare folder of that name is found too, as a package with no origin.
    return bool(spec and spec.origin)


def check_installed(package: str) -> None:
    """A framework is of no use without our plugin for it."""
    title, extra = _EXTRAS[package]
    if extra in ("torch", "jax", "tf") and not is_installed(plugin := f"stormlog.{package}"):
        remedy = f"In a clone of Stormlog, run `pip install ./stormlog-{extra}`."
        raise ModuleNotFoundError(f"This needs {title} and its plugin. {remedy}", name=plugin)
    if not is_installed(package):
        remedy = f'Run `pip install {package}`, or in a clone `pip install ".[{extra}]"`.'
        raise ModuleNotFoundError(f"This needs {title}. {remedy}", name=package)


def require(module: str) -> Any:
    """Import a module of an optional package, or say how to install that."""
    check_installed(module.removeprefix("stormlog.").partition(".")[0])
    return importlib.import_module(module)


def loader(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. A name's home is "module" or "module:name", in `package`."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, _, original = homes[name].partition(":")
        value = getattr(importlib.import_module(f"{package}.{module}"), original or name)
        setattr(sys.modules[package], name, value)
        return value

    return load
