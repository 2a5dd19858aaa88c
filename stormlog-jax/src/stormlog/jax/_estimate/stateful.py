"""BrainState keeps arrays in `State` objects, which a function reads and writes by itself."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from stormlog.plugin import patched_for_thread


def states_used(run: Callable[[Any], object], shapes: Any) -> Sequence[Any]:
    """The states that `run(shapes)` touches."""
    if (brainstate := sys.modules.get("brainstate")) is None:
        return ()

    def without_result(arrays: Any) -> None:
        run(arrays)

    return tuple(brainstate.transform.StatefulFunction(without_result).get_states(shapes))


@contextmanager
def holding(states: Sequence[Any], values: Sequence[Any]) -> Iterator[Callable[[], Any]]:
    """Put tracers in the states for a while. The function given returns what has been written."""
    if not states:
        yield tuple
        return
    before = [dict(vars(state)) for state in states]
    try:
        for state, value in zip(states, values, strict=True):
            vars(state)["_value"] = value
        with sys.modules["brainstate"].StateTraceStack() as trace:
            yield trace.get_write_state_values
    finally:
        for state, fields in zip(states, before, strict=True):
            vars(state).update(fields)


@contextmanager
def traced_apart() -> Iterator[None]:
    """Keep BrainState from reusing the user's traces, and the user from being given ours."""
    module = sys.modules.get("brainstate.transform._make_jaxpr")
    if module is None or not hasattr(module, "get_arg_cache_key"):
        yield
        return
    mark = object()

    def marked(*args: Any, **kwargs: Any) -> Any:
        key = original(*args, **kwargs)
        return key._replace(static_args=(key.static_args, mark))

    with patched_for_thread(module, "get_arg_cache_key", marked) as original:
        yield


def models_of(function: object, arguments: dict[str, object]) -> dict[str, Any]:
    """The models and bare states that the function is given or refers to, by name."""
    if (brainstate := sys.modules.get("brainstate")) is None:
        return {}
    named = _referred_to(function) | arguments
    kinds = brainstate.State, brainstate.graph.Node
    return {name: value for name, value in named.items() if isinstance(value, kinds)}


@contextmanager
def attributes_kept(models: dict[str, Any]) -> Iterator[None]:
    """A step that calls `init_all_states` would leave the model new states, full of tracers."""
    before = []
    for model in models.values():
        graph = sys.modules["brainstate"].graph
        nodes = graph.nodes(model).values() if isinstance(model, graph.Node) else ()
        before += [(vars(node), dict(vars(node))) for node in nodes]
    try:
        yield
    finally:
        for attributes, contents in before:
            attributes.clear()
            attributes.update(contents)


def names_of(states: Sequence[Any], models: dict[str, Any]) -> list[str]:
    """A state's path in one of the models, or else its class."""
    paths: dict[int, str] = {}
    for name, value in models.items():
        brainstate = sys.modules["brainstate"]
        inside = (
            {(): value} if isinstance(value, brainstate.State) else brainstate.graph.states(value)
        )
        for path, state in inside.items():
            paths.setdefault(id(state), ".".join(map(str, (name, *path))))
    return [
        paths.get(id(state)) or state.name or f"{type(state).__name__} {index}"
        for index, state in enumerate(states)
    ]


def _referred_to(function: Any) -> dict[str, object]:
    """Its variables, and those of the functions that it names."""
    found: dict[str, object] = {"self": getattr(function, "__self__", function)}
    waiting = [function]
    seen: set[int] = set()
    while waiting and len(seen) < 64:
        with suppress(TypeError, ValueError):  # not a function, or a cell that is still empty
            if id(each := inspect.unwrap(waiting.pop())) not in seen:
                seen.add(id(each))
                variables = inspect.getclosurevars(each)
                named = {**variables.globals, **variables.nonlocals}
                found = named | found
                waiting += filter(inspect.isfunction, named.values())
    return found
