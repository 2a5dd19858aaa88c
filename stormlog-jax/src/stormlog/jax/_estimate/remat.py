"""Trace a function as if its author had used `jax.checkpoint` with a policy.

That has to happen before differentiation, which is somewhere inside the user's function. So
whatever JAX is asked to differentiate is first traced, and given checkpoints.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad
from stormlog.jax._estimate.graphs import equations_in, programs_in
from stormlog.jax._estimate.tracing import Arrays
from stormlog.plugin import StormlogError, patched_for_thread

POLICIES = (
    "nothing_saveable",
    "dots_with_no_batch_dims_saveable",
    "dots_saveable",
    "everything_saveable",
)
_CHECKPOINTS = ("checkpoint", "remat", "remat2")
_HEAVY = ("dot_general", "conv_general_dilated")


@cache
def _trace_key() -> Any:
    """A setting that JAX's caches tell apart, so that no trace is shared with the user's own."""
    if not hasattr(jax, "make_user_context"):
        raise StormlogError("Trying a policy needs a newer JAX.")
    return jax.make_user_context()


@contextmanager
def rematerialising(policy: Callable[..., Any]) -> Iterator[set[str]]:
    """The set that it gives fills with the places where the policy was put."""
    places: set[str] = set()

    def linearize(function: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_checkpointed(function, policy, places), *args, **kwargs)

    with patched_for_thread(ad, "linearize", linearize) as original, _trace_key()(object()):
        yield places


def _checkpointed(function: Any, policy: Any, places: set[str]) -> Any:
    def checkpointed(*args: Any) -> Any:
        given, results = Arrays(args), []

        def forward(*arrays: Any) -> list[Any]:
            result = function(*given.filled(arrays))
            results.append(Arrays(result))
            return Arrays.of(result)

        program = jax.make_jaxpr(forward)(*Arrays.of(args))
        place, rewritten = _rewritten(program, policy)
        places.add(place)
        return results[0].filled(core.jaxpr_as_fun(rewritten)(*Arrays.of(args)))

    return checkpointed


def _rewritten(program: Any, policy: Any) -> tuple[str, Any]:
    names = {equation.primitive.name for equation in equations_in(program)}
    if names.intersection(_CHECKPOINTS):
        return "its checkpoints", _edited(program, _CHECKPOINTS, lambda _: {"policy": policy})

    def in_body(scan: Any) -> dict[str, Any]:
        # A loop already keeps the compiler from merging the two passes.
        return {"jaxpr": _wrapped(scan.params["jaxpr"], policy, prevent_cse=False)}

    if "scan" in names:
        return "each scan's body", _edited(program, ("scan",), in_body)
    layered = _by_layer(program, policy)
    if any(equation.primitive.name in _CHECKPOINTS for equation in equations_in(layered)):
        return "each repeated layer", layered
    return "the whole forward pass", _wrapped(program, policy)


def _wrapped(program: Any, policy: Any, *, prevent_cse: bool = True) -> Any:
    function = jax.checkpoint(core.jaxpr_as_fun(program), policy=policy, prevent_cse=prevent_cse)
    return jax.make_jaxpr(function)(*program.in_avals)


def _with_equations(program: Any, equations: list[Any]) -> Any:
    if isinstance(program, core.ClosedJaxpr):
        return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))
    return program.replace(eqns=equations)


def _descended(equation: Any, rewrite: Callable[[Any], Any]) -> Any:
    """The equation with each program inside it rewritten."""
    new = {id(inner): rewrite(inner) for inner in programs_in(equation)}
    settings = {
        name: tuple(new.get(id(item), item) for item in value)
        if type(value) is tuple
        else new.get(id(value), value)
        for name, value in equation.params.items()
    }
    return equation.replace(params=settings) if new else equation


def _edited(program: Any, names: tuple[str, ...], edit: Callable[[Any], dict[str, Any]]) -> Any:
    equations = []
    for equation in program.eqns:
        equation = _descended(equation, lambda inner: _edited(inner, names, edit))
        if equation.primitive.name in names:
            equation = equation.replace(params=equation.params | edit(equation))
        equations.append(equation)
    return _with_equations(program, equations)


def _by_layer(program: Any, policy: Any) -> Any:
    """Checkpoint each turn of the Python loop over the layers, wherever that is."""
    equations = list(program.eqns)
    if not (starts := _layer_starts(equations)):
        inside = [_descended(each, lambda inner: _by_layer(inner, policy)) for each in equations]
        return _with_equations(program, inside)
    end = min(2 * starts[-1] - starts[-2], len(equations))
    outputs = getattr(program, "jaxpr", program).outvars
    for start, stop in reversed(list(pairwise([*starts, end]))):
        later = {id(atom) for equation in equations[stop:] for atom in equation.invars}
        layer = _checkpoint_of(equations[start:stop], later | set(map(id, outputs)), policy)
        equations[start:stop] = [layer]
    return _with_equations(program, equations)


def _layer_starts(equations: list[Any]) -> list[int]:
    """Where the same call stack comes round again, with a matrix product in between."""
    turns: dict[object, list[int]] = defaultdict(list)
    for index, equation in enumerate(equations):
        if traceback := equation.source_info.traceback:
            codes, offsets = traceback.raw_frames()
            turns[(equation.primitive, tuple(map(id, codes)), tuple(offsets))].append(index)
    heavy = list(map(_is_heavy, equations))
    loops = [s for s in turns.values() if s[1:] and all(any(heavy[a:b]) for a, b in pairwise(s))]
    return loops[0] if loops else []


def _is_heavy(equation: Any) -> bool:
    inside = (each for inner in programs_in(equation) for each in inner.eqns)
    return equation.primitive.name in _HEAVY or any(map(_is_heavy, inside))


def _checkpoint_of(equations: list[Any], needed: set[int], policy: Any) -> Any:
    made = [output for equation in equations for output in equation.outvars]
    own = set(made)
    atoms = (atom for equation in equations for atom in equation.invars)
    inputs = list(dict.fromkeys(a for a in atoms if isinstance(a, core.Var) and a not in own))
    outputs = [output for output in made if id(output) in needed]

    def layer(*arrays: Any) -> Any:
        return core.eval_jaxpr(body, (), *arrays)

    effects = core.join_effects(*(equation.effects for equation in equations))
    unnamed = core.DebugInfo("checkpoint", "layer", None, None)
    body = core.Jaxpr((), inputs, outputs, equations, effects, unnamed)
    (call,) = jax.make_jaxpr(jax.checkpoint(layer, policy=policy))(*(v.aval for v in inputs)).eqns
    return call.replace(invars=inputs, outvars=outputs, source_info=equations[0].source_info)
