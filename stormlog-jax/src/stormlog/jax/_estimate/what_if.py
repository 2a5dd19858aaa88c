"""Compile a call again with one thing changed, and say what that saves and costs."""

import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import attrs

import jax
from stormlog.jax._compilations import unrecorded
from stormlog.jax._estimate import graphs, remat, stateful
from stormlog.jax._estimate.compiling import Compiled, compile_program
from stormlog.jax._estimate.tracing import STATE, Call, Input, Program
from stormlog.plugin import StormlogError, cannot_estimate, format_size, printable

# Alignment and a few scalars move the peak by about this share.
_NOISE = 0.001
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@attrs.frozen(kw_only=True, repr=False)
class WhatIf:
    """A change, as compiled. If it could not be, `error` says why and the figures are None."""

    change: str
    backend: str
    peak_bytes: int | None = None
    # Negative if the change makes the peak higher.
    saved_bytes: int | None = None
    # The part of that which is a change in the modelled kernel workspace, and not XLA's figure.
    modelled_bytes: int | None = None
    flops: int | None = None
    extra_flops: int | None = None
    error: str | None = None

    def __repr__(self) -> str:
        return printable(f"{self.change}: {self.error or self._outcome()}")

    def _outcome(self) -> str:
        assert self.peak_bytes is not None and self.saved_bytes is not None
        share = self.saved_bytes / max(self.peak_bytes + self.saved_bytes, 1)
        words = f"saves {format_size(self.saved_bytes)} ({share:.0%})"
        if share < _NOISE:
            words = f"the compiler shows no saving for {self.backend}"
            words += f", but {format_size(-self.saved_bytes)} more" if share < -_NOISE else ""
        if self.modelled_bytes:
            change = "less" if self.modelled_bytes > 0 else "more"
            words += (
                f", counting {format_size(abs(self.modelled_bytes))} {change} modelled workspace"
            )
        if self.flops is None or self.extra_flops is None:
            return f"{words}; FLOPs unknown"
        more = self.extra_flops / max(self.flops - self.extra_flops, 1)
        if abs(more) < _NOISE:
            return f"{words}; no extra FLOPs"
        return f"{words}; {self.extra_flops:+.2g} FLOPs ({more:+.1%})"


class WhatIfs(list[WhatIf]):
    """Printing it gives a line for each."""

    def __repr__(self) -> str:
        if not self:
            return "There is nothing to donate, to rematerialise or to make narrower."
        return "\n".join([f"Compiled for {self[0].backend}:", *(f"  {each}" for each in self)])


@contextmanager
def estimating() -> Iterator[None]:
    """Keep this work out of any recording, and give its errors the user's line."""
    try:
        with unrecorded(), jax.disable_jit(False):
            yield
    except StormlogError:
        raise
    except _NEEDS_VALUES as error:
        why = (
            "it needs an array's values, and tracing has only shapes"
            f" ({type(error).__name__}). Use jnp.where or lax.cond, or pass a Python value."
        )
        raise cannot_estimate(error, why) from error
    except Exception as error:
        raise cannot_estimate(error) from error


class Baseline:
    """The call as it stands, from which the changes start."""

    def __init__(self, call: Call, program: Program, compiled: Compiled) -> None:
        self._call, self._program = call, program
        self._peak_bytes, self._flops = compiled.peak_bytes, compiled.flops
        self._backend, self._workspace_bytes = compiled.platform, compiled.workspace_bytes
        # The user may ask after leaving `jax.set_mesh`.
        self._mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None

    def everything(self) -> WhatIfs:
        changes: list[dict[str, Any]] = [{"donate": [name]} for name in self._worth_donating()]
        if len(changes) > 1:
            changes.append({"donate": self._worth_donating()})
        if graphs.differentiates(self._program.jaxpr):
            changes += [{"policy": policy} for policy in remat.POLICIES]
        widest = max((_float_bytes(each) for each in self._call.inputs), default=0)
        changes += [{"dtype": name} for name, n in (("float32", 4), ("bfloat16", 2)) if n < widest]
        return WhatIfs(self.changed(**change) for change in changes)

    def _worth_donating(self) -> list[str]:
        """The arguments with an array that an output could take the place of."""
        outputs = {(out.shape, out.dtype) for out in self._program.jaxpr.out_avals}
        names = (
            each.argument
            for each, array in zip(self._program.inputs, self._program.jaxpr.in_avals, strict=True)
            if not each.donated and array.shape and (array.shape, array.dtype) in outputs
        )
        # BrainState has no way to donate its states.
        return [name for name in dict.fromkeys(names) if name != STATE]

    def changed(
        self, donate: Collection[int | str] = (), policy: Any = None, dtype: Any = None
    ) -> WhatIf:
        names = list(map(self._argument, donate))
        narrow = None if dtype is None else _float_type(dtype)
        label, rule = (None, None) if policy is None else _policy(policy)
        donation = f"donate {', '.join(names)}" if names else None
        changes = filter(None, [donation, label, narrow and f"in {narrow}"])
        result = WhatIf(change=" + ".join(changes), backend=self._backend)
        if not result.change:
            raise StormlogError("Give at least one of donate, remat and dtype.")
        try:
            with estimating(), self._in_mesh(), warnings.catch_warnings():
                # That an argument cannot be reused shows in the figure.
                warnings.filterwarnings("ignore", "Some donated buffers")
                program, places = self._traced(rule, narrow)
                inputs = [_donated(each, names) for each in program.inputs]
                compiled = compile_program(attrs.evolve(program, inputs=inputs))
        except StormlogError as error:
            return attrs.evolve(result, error=str(error))
        if label:
            change = result.change.replace(label, f"{label} on {' and '.join(sorted(places))}")
            result = attrs.evolve(result, change=change)
        flops, before = compiled.flops, self._flops
        return attrs.evolve(
            result,
            peak_bytes=compiled.peak_bytes,
            saved_bytes=self._peak_bytes - compiled.peak_bytes,
            modelled_bytes=self._workspace_bytes - compiled.workspace_bytes,
            flops=flops,
            extra_flops=None if flops is None or before is None else flops - before,
        )

    def _in_mesh(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._mesh is None or self._mesh.empty else jax.set_mesh(self._mesh)

    def _traced(self, policy: Any, dtype: Any) -> tuple[Program, Collection[str]]:
        if policy is None and dtype is None:
            return self._program, ()
        inputs = [_narrowed(each, dtype) for each in self._call.inputs]
        if dtype and all(map(operator.is_, inputs, self._call.inputs)):
            raise StormlogError(f"No argument has a float type that is wider than {dtype}.")
        with ExitStack() as stack:
            stack.enter_context(stateful.traced_apart())
            places = stack.enter_context(remat.rematerialising(policy)) if policy else set()
            program = self._call.trace(inputs)
        if policy and not places:
            raise StormlogError("It has no backward pass, so there is nothing to rematerialise.")
        return program, places

    def _argument(self, which: int | str) -> str:
        positions = self._call.positions
        name = positions[which] if type(which) is int and 0 <= which < len(positions) else which
        known = dict.fromkeys(each.argument for each in self._program.inputs)
        if not isinstance(name, str) or name not in known:
            choices = ", ".join(known) or "none"
            raise StormlogError(f"Cannot donate {which!r}. The arguments with arrays: {choices}.")
        return name


def _policy(policy: Any) -> tuple[str, Callable[..., Any]]:
    if callable(policy):
        return f"remat {getattr(policy, '__name__', type(policy).__name__)}", policy
    if policy not in remat.POLICIES:
        raise StormlogError(
            f"There is no policy {policy!r}. Give one of {', '.join(remat.POLICIES)}, or a policy"
            " made with jax.checkpoint_policies."
        )
    return f"remat {policy}", getattr(jax.checkpoint_policies, policy)


def _float_type(dtype: Any) -> str:
    try:
        if jax.numpy.issubdtype(found := jax.numpy.dtype(dtype), jax.numpy.floating):
            return str(found)
    except TypeError:
        pass
    raise StormlogError(f"{dtype!r} is not a floating-point type, such as 'bfloat16'.")


def _float_bytes(argument: Input) -> int:
    dtype = jax.dtypes.canonicalize_dtype(argument.shape.dtype, allow_extended_dtype=True)
    return int(dtype.itemsize) if jax.dtypes.issubdtype(dtype, jax.numpy.floating) else 0


def _narrowed(argument: Input, dtype: str | None) -> Input:
    if dtype is None or _float_bytes(argument) <= jax.numpy.dtype(dtype).itemsize:
        return argument
    shape = jax.ShapeDtypeStruct(argument.shape.shape, dtype, sharding=argument.shape.sharding)
    return attrs.evolve(argument, shape=shape)


def _donated(argument: Input, names: Sequence[str]) -> Input:
    return attrs.evolve(argument, donated=argument.donated or argument.argument in names)
