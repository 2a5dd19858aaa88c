"""Make the estimates that test_estimates.py checks, and print them as JSON."""

import dataclasses
import functools
import json
import runpy
import sys
import warnings
from pathlib import Path

import attrs
import jax
import jax.numpy as jnp
import numpy as np

import stormlog
from stormlog.jax import estimate
from stormlog.jax._estimate import estimate_returned
from stormlog.plugin import Estimate, StormlogError

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "benchmarks"))
outcomes = {}


def plain(value):
    if isinstance(value, Estimate):
        return {**value.to_dict(), "text": str(value)}
    return {**attrs.asdict(value), "text": str(value)} if attrs.has(type(value)) else value.tolist()


def example(name, *results):
    variables = runpy.run_path(str(ROOT / f"examples/estimates/jax_{name}.py"), run_name="__main__")
    outcomes[name] = {result: variables[result] for result in results}
    return variables


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except StormlogError as error:
        return str(error)
    return None


def by_xla(jitted, *args):
    memory = jitted.lower(*args).compile().memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    return sum(sizes) - memory.alias_size_in_bytes


devices = example("four_devices", "alone", "under_pmap", "sharded")
outcomes["pmap by XLA"] = by_xla(devices["mapped"], devices["weights"], floats(4, 2048, 512))
split = devices["floats"](400, split=["devices"]).sharding
outcomes["in_shardings"] = estimate(
    jax.jit(lambda x, unused: x * 2, in_shardings=split), floats(400), floats(4000)
)
stack = example("deep_stack", "plain", "checkpointed", "what_ifs")
example("per_example_gradients", "summed", "per_example")
mlp = example("mlp", "estimate", "donated")
outcomes["mlp by XLA"] = by_xla(*mlp["training"](32))

# The user's own function, compiled after the what-ifs, is as it was.
gradient = stack["gradient"](stack["layer"])
shapes = stack["weights"], stack["batch"]
estimate(gradient, *shapes).what_if(remat="nothing_saveable")
outcomes["after a what-if"] = by_xla(gradient, *shapes)
outcomes["policy replaced"] = stack["checkpointed"].what_if(remat="everything_saveable")
outcomes["policy of one's own"] = stack["plain"].what_if(
    remat=jax.checkpoint_policies.save_only_these_names("none"), donate=0
)


def unrolled(layers, x):
    for weights in layers:
        x = jnp.tanh(x @ weights)
    return x.sum()


layered = estimate(jax.grad(unrolled), [floats(64, 64)] * 4, floats(512, 64))
outcomes["unrolled"] = layered.what_if(remat="nothing_saveable")
doubled = estimate(lambda x: x * 2, floats(1024, 1024))
outcomes["doubled"] = doubled.what_ifs()
outcomes["no backward pass"] = doubled.what_if(remat="dots_saveable")
outcomes["nothing to narrow"] = doubled.what_if(donate=None, dtype="float64")
outcomes["fit"] = [
    estimate_returned(lambda call=call: call).peak_bytes
    for call in (
        (unrolled, [floats(8, 8)], floats(2, 8)),
        (unrolled, ([floats(8, 8)], floats(2, 8))),
        (lambda both: unrolled(*both), ([floats(8, 8)], floats(2, 8))),
    )
]
with jax.enable_x64(True):
    images, kernel = np.ones((4, 8, 32, 32)), np.ones((8, 8, 3, 3))
    convolved = estimate(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"), images, kernel)
    outcomes["convolved"] = [convolved, convolved.what_if(dtype="float32")]
mixed = estimate(lambda x: jax.lax.add(x, jnp.ones(8, jnp.float32)), floats(8))
outcomes["cannot be narrowed"] = mixed.what_if(dtype="bfloat16")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["table"], meta_fields=["name"])
@dataclasses.dataclass
class Embedding:
    table: object
    name: str


@functools.partial(jax.jit, static_argnums=1, static_argnames="mode", donate_argnames="spare")
def repeated(embedding, times, *, mode, spare, unused):
    assert mode == "tile"
    return jnp.tile(embedding.table, times), spare + 1


extras = {"mode": "tile", "spare": np.zeros(256), "unused": floats(4096)}
outcomes["static"] = estimate(repeated, Embedding(jnp.ones(1024), "words"), 8, **extras)
real = jnp.ones(256)
estimate(repeated, Embedding(real, "words"), 2, **{**extras, "spare": real})
outcomes["donated array deleted"] = real.is_deleted()

fired = []


def noisy(x):
    jax.debug.print("the debug print fired {}", x.sum(), ordered=True)
    jax.debug.callback(fired.append, x)
    jax.experimental.io_callback(lambda x: fired.append(x), None, x)
    return jax.pure_callback(lambda x: fired.append(x) or x, floats(8), x)


outcomes["noisy"] = estimate(noisy, floats(8))
outcomes["noisy"].what_if(donate="x")
jax.effects_barrier()
outcomes["fired"] = len(fired)

TABLE = np.arange(2**19, dtype=np.float32)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    outcomes["captured"] = estimate(jax.jit(lambda x: x * TABLE), floats(2**19))
    outcomes["bound"] = estimate(functools.partial(jax.jit(jnp.multiply), TABLE), floats(2**19))
outcomes["warnings"] = [str(warning.message) for warning in caught]


def fused(x):
    never_stored = x[:, None] * x[None, :]
    ordered = jnp.sort(jnp.tile(x, 64))
    return never_stored.max() + ordered[5]


outcomes["fused"] = estimate(fused, floats(4096))


def branching(x):
    if x.sum() > 0:
        return x
    return -x


outcomes["errors"] = {
    "branch": error_of(estimate, branching, floats(4)),
    "numpy": error_of(estimate, lambda x: np.asarray(x), floats(4)),
    "shapes": error_of(estimate, lambda x: x @ x, floats(2, 3)),
    "arguments": error_of(estimate, branching),
    "8 of 4 devices": error_of(estimate, jax.pmap(lambda x: x), floats(8, 2)),
    "5 of 4 devices": error_of(estimate, jax.pmap(lambda x: x), floats(5, 2)),
    "in pmap": error_of(estimate, jax.pmap(lambda x: jax.lax.squeeze(x, [0])), floats(4, 2)),
    "not callable": error_of(estimate, floats(4)),
    "donate": error_of(doubled.what_if, donate="y"),
    "donate a float": error_of(doubled.what_if, donate=1.5),
    "fit": error_of(estimate_returned, lambda: real),
    "policy": error_of(doubled.what_if, remat="bananas"),
    "dtype": error_of(doubled.what_if, dtype="int8"),
    "nothing": error_of(doubled.what_if),
}

import estimates_jax as benchmark  # noqa: E402

outcomes["accuracy"] = {
    case: [benchmark.estimate(case, size), benchmark.measure(case, size)]
    for case, size in (("mlp", 512), ("convnet", 8))
}

libraries = example("flax_and_equinox", "in_flax", "in_equinox")
flax_model, flax_optimizer = libraries["flax_state"]()
equinox_model, equinox_state = libraries["equinox_state"]()
unjitted = libraries["flax_step"].__wrapped__
outcomes["flax unjitted"] = estimate(unjitted, flax_model, flax_optimizer, libraries["batch"])
outcomes["flax steps taken"] = flax_optimizer.step[...]
outcomes["a model called"] = estimate(equinox_model, floats(512))

brain = example("brainstate_stack", "plain", "checkpointed")
model = brain["model"]
before = model.weights.value, model.calls.value
outcomes["brainstate what-if"] = brain["plain"].what_if(remat="nothing_saveable")
outcomes["brainstate narrowed"] = brain["plain"].what_if(dtype="bfloat16")


def failing(x):
    model.calls.value += 1
    return float(x)


def initialising(x):
    model.calls, model.trace = type(model.calls)(0), type(model.calls)(x)
    return x


estimate(initialising, floats(4))
outcomes["state added"] = hasattr(model, "trace")
outcomes["errors"]["stateful"] = error_of(estimate, failing, floats())
outcomes["states kept"] = [model.weights.value is before[0], model.calls.value is before[1]]
brain["train_step"](jnp.ones((2, 256)), checkpoint=True)
outcomes["calls after one step"] = model.calls.value
del before

outcomes["open loop"] = estimate(
    lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), floats(4)
).notes
outcomes["roles"] = stormlog.inspect().devices[0].roles
print(json.dumps(outcomes, default=plain))
