"""Find plugins, and call each on its own so that one's failure stays its own."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import pluggy

from stormlog._base.errors import describe
from stormlog._isolation import own_imports
from stormlog._model.error_text import harmless_description
from stormlog._plugins import hookspecs
from stormlog._process.signal_handlers import contained
from stormlog._process.threads import within

if TYPE_CHECKING:
    from importlib import metadata

T = TypeVar("T")

DISABLE_VARIABLE = "STORMLOG_DISABLE"
# They are no plugins, but are switched off in the same way.
ESCALATION, TRACE = "escalation", "trace"
TIMEOUT_S = 5.0

_PROVIDES = {
    "stormlog_devices": "devices",
    "stormlog_collectors": "collectors",
    "stormlog_inspectors": "inspectors",
    "stormlog_out_of_memory": "out-of-memory errors",
    "stormlog_advice": "advice",
    "stormlog_analyze": "analyzers",
    "stormlog_remedies": "remedies",
    "stormlog_estimators": "estimators",
    "stormlog_exporters": "exporters",
    "stormlog_readers": "readers",
}

# Plugins that `stormlog.testing.registered` adds to the installed ones.
extra_plugins: dict[str, object] = {}


@attrs.define(kw_only=True)
class Plugin:
    name: str
    entry_point: metadata.EntryPoint | None = None
    disabled: bool = False
    failure: str | None = None
    # The same, as a recording may have it.
    harmless_failure: str | None = None
    hooks: dict[str, pluggy.HookCaller] = attrs.field(factory=dict)

    @property
    def provides(self) -> list[str]:
        return [kind for hook, kind in _PROVIDES.items() if hook in self.hooks]

    def call(self, hook: str, **arguments: Any) -> Any:
        """This plugin's answer to a hook, or None if it does not implement it."""
        return next(iter(self.hooks[hook](**arguments)), None) if hook in self.hooks else None

    def attempt(self, work: Callable[[], T], timeout_s: float | None = None) -> T | None:
        """Run the plugin's code. If that raises or hangs, keep the reason and return None."""
        with contained(self._fail):
            return within(timeout_s or TIMEOUT_S, work)
        return None

    def _fail(self, error: BaseException) -> None:
        self.failure, self.harmless_failure = describe(error), harmless_description(error)

    def answers(self, hook: str, expected: type[T], **arguments: Any) -> list[T]:
        items = list(self.call(hook, **arguments) or ())
        for item in items:
            if not isinstance(item, expected):
                raise TypeError(f"{hook} gave a {type(item).__name__}, not {expected.__name__}")
        return items

    def gather(
        self, hook: str, expected: type[T], timeout_s: float | None = None, **arguments: Any
    ) -> list[T]:
        if hook not in self.hooks:
            return []
        return self.attempt(lambda: self.answers(hook, expected, **arguments), timeout_s) or []


def _load(source: Callable[[], object], name: str) -> dict[str, pluggy.HookCaller]:
    plugin = source()
    # Each recorded block looks for plugins, and a module outlives them all.
    return (_register_once if isinstance(plugin, ModuleType) else _register)(plugin, name)


def _register(module: object, name: str) -> dict[str, pluggy.HookCaller]:
    # A manager each, because in a shared one the first exception ends the call for all.
    manager = pluggy.PluginManager("stormlog")
    manager.add_hookspecs(hookspecs)
    manager.register(module, name)
    manager.check_pending()
    return {hook.name: hook for hook in manager.get_hookcallers(module) or ()}


_register_once = lru_cache(maxsize=64)(_register)


def disabled_names(more: Iterable[str] = ()) -> set[str]:
    lists = [os.environ.get(DISABLE_VARIABLE, ""), *more]
    return {name for names in lists for name in names.replace(",", " ").split()}


def search_places(environment: Mapping[str, str] = os.environ) -> list[str]:
    """Two Pythons for which these are the same find the same plugins."""
    return [sys.prefix, environment.get("PYTHONPATH", "")]


def discover(disable: Collection[str] = (), known: Mapping[str, str] | None = None) -> list[Plugin]:
    """Load every installed plugin that is not switched off.

    `known` gives the "module:attribute" of each, which spares a job the search and its imports.
    """
    off = disabled_names(disable)
    plugins: dict[str, Plugin] = {}
    # One block for all, since each goes through all of `sys.modules`.
    with own_imports():
        for name, point, source in _sources(known):
            if name not in plugins:
                plugins[name] = plugin = Plugin(name=name, entry_point=point, disabled=name in off)
                if not plugin.disabled:
                    plugin.hooks = plugin.attempt(partial(_load, source, name)) or {}
            # The root wheel and a member both list the same plugin.
            elif point != plugins[name].entry_point:
                key, clash = f"{name} {len(plugins)}", f"another plugin is already named {name}"
                plugins[key] = Plugin(name=name, entry_point=point, failure=clash)
    return list(plugins.values())


def _sources(
    known: Mapping[str, str] | None,
) -> Iterator[tuple[str, metadata.EntryPoint | None, Callable[[], object]]]:
    if known is None:
        from importlib.metadata import entry_points

        yield from ((point.name, point, point.load) for point in entry_points(group="stormlog"))
    for name, target in (known or {}).items():
        yield name, None, partial(pkgutil.resolve_name, target)
    for name in extra_plugins:
        yield name, None, lambda name=name: extra_plugins[name]  # type: ignore[misc]
