"""JAX's cases for estimates.py: one training step with Adam, its state donated."""

import math
import time
from functools import partial

import jax
import jax.numpy as jnp
import optax
from estimates import peak_of

import stormlog.jax

CASES = {"mlp": (256, 1024, 4096), "convnet": (8, 32, 64), "transformer": (2, 4, 8)}
OPTIMIZER = optax.adam(1e-4)


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def mlp(batch_size):
    def forward(params, x):
        for layer in params["layers"]:
            x = jax.nn.gelu(x @ layer["w"] + layer["b"])
        return x @ params["head"]

    layers = [{"w": floats(1024, 1024), "b": floats(1024)} for _ in range(6)]
    params = {"layers": layers, "head": floats(1024, 10)}
    return forward, params, floats(batch_size, 1024), integers(batch_size)


def convnet(batch_size):
    def forward(params, x):
        for index, kernel in enumerate(params["kernels"]):
            strides = (2, 2) if index == 2 else (1, 1)
            x = jax.lax.conv_general_dilated(
                x, kernel, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(jax.nn.standardize(x, axis=(0, 1, 2)))
        return x.mean((1, 2)) @ params["head"]

    kernels = [floats(3, 3, *widths) for widths in ((3, 32), (32, 64), (64, 128), (128, 128))]
    params = {"kernels": kernels, "head": floats(128, 10)}
    return forward, params, floats(batch_size, 64, 64, 3), integers(batch_size)


def transformer(
    batch_size, depth=4, width=512, hidden=1376, words=8192, length=256, dtype=jnp.float32
):
    """A decoder of Llama's shape, with its layers unrolled."""
    heads = width // 128

    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def block(x, layer):
        q, k, v = ((norm(x) @ layer[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["o"]
        return x + (jax.nn.silu(norm(x) @ layer["gate"]) * (norm(x) @ layer["up"])) @ layer["down"]

    def forward(params, tokens):
        x = params["embedding"][tokens]
        for layer in params["layers"]:
            x = block(x, layer)
        return norm(x) @ params["head"]

    matrix = partial(floats, dtype=dtype)
    layer = {name: matrix(width, width) for name in "qkvo"}
    layer |= {"gate": matrix(width, hidden), "up": matrix(width, hidden)}
    layer |= {"down": matrix(hidden, width)}
    params = {"embedding": matrix(words, width), "head": matrix(width, words)}
    tokens = integers(batch_size, length)
    return forward, params | {"layers": [layer] * depth}, tokens, tokens


def training_step(forward, params, inputs, labels):
    """The jitted step, and the shapes of its arguments."""

    def loss(params, inputs, labels):
        logits = forward(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, inputs, labels):
        updates, state = OPTIMIZER.update(jax.grad(loss)(params, inputs, labels), state)
        return optax.apply_updates(params, updates), state

    return step, (params, jax.eval_shape(OPTIMIZER.init, params), inputs, labels)


def estimate(case, batch_size):
    step, shapes = training_step(*globals()[case](batch_size))
    return stormlog.jax.estimate(step, *shapes).peak_bytes


def measure(case, batch_size):
    step, shapes = training_step(*globals()[case](batch_size))
    # Compiled first, since the compiler's own memory is no part of the estimate.
    program = step.lower(*shapes).compile()
    make = jax.jit(lambda: jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), shapes))
    results = []

    def run():
        results.append(jax.block_until_ready(program(*jax.block_until_ready(make()))))

    # The first run generates kernels and starts threads, which are no part of it either.
    run()
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    # XLA frees a run's buffers a moment after its results are ready.
    time.sleep(1)
    return peak_of(run)


def large():
    """Llama 2 7B's shape in bfloat16, with 2,048 tokens."""
    model = transformer(1, 32, 4096, 11008, 32000, 2048, jnp.bfloat16)
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model[1])) > 6.7e9
    step, shapes = training_step(*model)
    return stormlog.jax.estimate(step, *shapes).peak_bytes
