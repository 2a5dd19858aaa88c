"""Write the API reference from the source: python scripts/api_reference.py [FILE].

It needs Stormlog installed. FILE is build/api.md by default.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import stormlog

_QUALIFIER = re.compile(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])")


def public_modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for found in sorted(pkgutil.iter_modules(package.__path__), key=lambda found: found.name):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            yield from public_modules(module) if found.ispkg else [module]


def signature(name: str, value: Any) -> str:
    try:
        found = inspect.signature(value)
    except (TypeError, ValueError):
        return name
    parameters = [each for each in found.parameters.values() if each.name != "self"]
    returns = found.empty if inspect.isclass(value) else found.return_annotation
    text = str(found.replace(parameters=parameters, return_annotation=returns))
    return name + _QUALIFIER.sub("", text)


def description(value: Any) -> str:
    text = inspect.getdoc(value) or ""
    # A dataclass with no docstring is given its signature for one.
    return "" if dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(") else text


def members(cls: type) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("stormlog")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        member = getattr(cls, name)
        if isinstance(member, property) or inspect.isroutine(member):
            title = name if isinstance(member, property) else signature(name, member)
            yield f"- `{title}` {' '.join(description(member).split())}".rstrip()


def reference() -> str:
    parts, homes = ["# API reference"], dict[int, str]()
    for module in public_modules(stormlog):
        # dir() leaves out the names whose framework is absent. Their own modules describe them.
        names = [name for name in getattr(module, "__all__", ()) if name in dir(module)]
        if not (names := [name for name in names if name[0] != "_"]):
            continue
        parts += [f"## {module.__name__}", description(module)]
        elsewhere = []
        for name in names:
            full = f"{module.__name__}.{name}"
            try:
                value = getattr(module, name)
            except ImportError as error:
                parts += [f"### {full}", f"Install `{error.name}` to have this described."]
                continue
            if (home := homes.setdefault(id(value), full)) != full:
                elsewhere.append(f"- `{name}` is [`{home}`](#{home.replace('.', '').lower()})")
                continue
            parts.append(f"### {full}")
            if inspect.isclass(value) or inspect.isroutine(value):
                parts += [f"```py\n{signature(name, value)}\n```", description(value)]
                parts.append("\n".join(members(value)) if inspect.isclass(value) else "")
            else:
                parts.append(f"`{value!r}`")
        if elsewhere:
            parts += [f"### Also in {module.__name__}", "\n".join(elsewhere)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1] if sys.argv[1:] else "build/api.md")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(reference(), encoding="utf-8")
    print(f"Wrote {path}")
