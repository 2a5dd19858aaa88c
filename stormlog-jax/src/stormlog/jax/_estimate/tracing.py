"""Trace a call, of any library's making, to the one program that would be compiled for it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import attrs
import numpy as np

import jax
from jax.extend import core
from stormlog.jax._estimate import stateful
from stormlog.jax._estimate.graphs import line_of, programs_in
from stormlog.jax._stack import size_of
from stormlog.plugin import Location, StormlogError, is_user_file

# The name of the argument that BrainState's states make up between them.
STATE = "State"
# Wrappers convert a scalar or split a key on the way to the jitted function.
_SMALL_BYTES = 256


@attrs.frozen(kw_only=True)
class Input:
    """An array that the program is given."""

    path: str
    # The function's parameter that it is part of.
    argument: str
    shape: Any
    location: Location | None = None
    donated: bool = False


@attrs.frozen(kw_only=True)
class Program:
    jaxpr: Any
    inputs: list[Input]
    # Arrays among the call's arguments that never reach the jitted function.
    unused: list[Input] = attrs.field(factory=list)
    # For `jax.jit`, or None if the function is not jitted.
    options: dict[str, Any] | None = None


class Arrays:
    """A pytree with its arrays taken out. Any other leaf stays a plain Python value."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._places = [index for index, (_, leaf) in enumerate(leaves) if _is_array(leaf)]
        self._rest = [None if _is_array(leaf) else leaf for _, leaf in leaves]
        self.paths = [leaves[index][0] for index in self._places]

    @staticmethod
    def of(tree: Any) -> list[Any]:
        return list(filter(_is_array, jax.tree.leaves(tree)))

    def filled(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self._rest)
        for index, array in zip(self._places, arrays, strict=True):
            leaves[index] = array
        return self._structure.unflatten(leaves)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _shape_of(array: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    # An array that nobody placed goes wherever the program needs it.
    sharding = array.sharding if getattr(array, "committed", False) else None
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    weak = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding, weak_type=weak)


class Call:
    """A function and the shapes of its arguments. It keeps none of their arrays."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        # A model that is called is a pytree of arrays itself.
        self._arrays = Arrays((function, args, kwargs))
        self.positions = _parameter_names(function, len(args))
        shapes = map(_shape_of, Arrays.of((function, args, kwargs)))
        self.inputs = list(map(self._input, self._arrays.paths, shapes))
        named = dict(zip(self.positions, args, strict=True)) | kwargs
        self._models = stateful.models_of(function, named)
        self._states = stateful.states_used(self._run, [each.shape for each in self.inputs])
        self._values = Arrays([state.value for state in self._states])
        names = stateful.names_of(self._states, self._models)
        arrays = Arrays.of([state.value for state in self._states])
        for (first, *rest), array in zip(self._values.paths, arrays, strict=True):
            path = names[first.idx] + jax.tree_util.keystr(tuple(rest))
            where = line_of(self._states[first.idx].source_info)
            self.inputs.append(
                Input(path=path, argument=STATE, shape=_shape_of(array), location=where)
            )

    def _input(self, path: Any, shape: Any) -> Input:
        argument, rest = "self", path[1:]
        if path[0].idx:
            argument = self.positions[path[1].idx] if path[0].idx == 1 else path[1].key
            rest = path[2:]
        return Input(path=argument + jax.tree_util.keystr(rest), argument=argument, shape=shape)

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        function, args, kwargs = call = self._arrays.filled(arrays)
        try:
            with stateful.attributes_kept(self._models):
                results = Arrays.of(function(*args, **kwargs))
        except ValueError as error:
            if _lacks_devices(error):
                raise StormlogError(
                    f"pmap needs more devices than the {jax.local_device_count()} that there are."
                    ' For virtual ones, call jax.config.update("jax_num_cpu_devices", N) first.'
                ) from error
            raise
        # Flax updates its arguments in place, and that work must not look like dead code.
        known = set(map(id, (*arrays, *results)))
        return results + [array for array in Arrays.of(call) if id(array) not in known]

    def trace(self, inputs: list[Input]) -> Program:
        count = len(self._arrays.paths)

        def estimated(*arrays: Any) -> list[Any]:
            with stateful.holding(self._states, self._values.filled(arrays[count:])) as written:
                return self._run(arrays[:count]) + Arrays.of(written())

        whole = jax.make_jaxpr(estimated)(*(each.shape for each in inputs))
        work = [equation for equation in whole.eqns if not _is_negligible(equation)]
        names = [equation.primitive.name for equation in work]
        if "xla_pmap" in names:
            raise StormlogError("An estimate under pmap needs JAX 0.8 or later.")
        if names in (["jit"], ["pjit"]):
            return _jitted(work[0], whole, inputs)
        return Program(jaxpr=whole, inputs=inputs)


def _lacks_devices(error: ValueError) -> bool:
    """While it is traced, pmap makes do with the devices that there are, and fails obscurely."""
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    in_pmap = [index for index, file in enumerate(files) if file.endswith("pmap.py")]
    if not in_pmap or any(map(is_user_file, files[in_pmap[0] :])):
        return False
    return any(words in str(error) for words in ("to squeeze", "divisible"))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names, rest = [], "args"
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind < parameter.VAR_POSITIONAL:
                names.append(parameter.name)
    return [*names[:count], *(f"{rest}[{index}]" for index in range(count - len(names)))]


def _is_negligible(equation: Any) -> bool:
    small = all(size_of(output.aval) <= _SMALL_BYTES for output in equation.outvars)
    return small and not any(programs_in(equation))


def _jitted(call: Any, whole: Any, given: list[Input]) -> Program:
    """The jitted function by itself. Inside another, it would lose its donations and shardings."""
    settings, jaxpr = call.params, call.params["jaxpr"]
    known = dict(zip(whole.jaxpr.invars, given, strict=True))
    bound = dict(zip(whole.jaxpr.constvars, whole.consts, strict=True))
    names = getattr(jaxpr.jaxpr.debug_info, "arg_names", None) or ()
    inputs = []
    for index, atom in enumerate(call.invars):
        variable = None if isinstance(atom, core.Literal) else atom
        name = (names[index] if index < len(names) else None) or f"input {index}"
        found = known.get(variable) or Input(
            path=name, argument=name, shape=_shape_of(bound.get(variable, atom.aval))
        )
        inputs.append(attrs.evolve(found, donated=settings["donated_invars"][index]))
    passed = {atom for atom in call.invars if not isinstance(atom, core.Literal)}
    options = {
        "in_shardings": tuple(settings["in_shardings"]),
        "out_shardings": list(settings["out_shardings"]),
        "keep_unused": settings["keep_unused"],
    }
    if compiler_options := settings.get("compiler_options_kvs"):
        options["compiler_options"] = dict(compiler_options)
    return Program(
        jaxpr=jaxpr,
        inputs=_spread(jaxpr, inputs),
        unused=[each for variable, each in known.items() if variable not in passed],
        options=options,
    )


def _spread(jaxpr: Any, inputs: list[Input]) -> list[Input]:
    """`pmap` moves its arguments to where it needs them before the program starts."""
    if [equation.primitive.name for equation in jaxpr.eqns] != ["shard_map"]:
        return inputs
    (mapped,) = jaxpr.eqns
    mesh = mapped.params["mesh"]
    if not isinstance(mesh, jax.sharding.Mesh) or "in_specs" not in mapped.params:
        return inputs
    specs = dict(zip(map(id, mapped.invars), mapped.params["in_specs"], strict=True))
    spread = []
    for variable, each in zip(jaxpr.jaxpr.invars, inputs, strict=True):
        placed = each.shape.sharding
        if id(variable) in specs and (placed is None or placed.num_devices != mesh.size):
            sharding = jax.sharding.NamedSharding(mesh, specs[id(variable)])
            each = attrs.evolve(each, shape=each.shape.update(sharding=sharding))
        spread.append(each)
    return spread
