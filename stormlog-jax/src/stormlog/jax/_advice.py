"""What to change in a JAX program, for each cause of recompilation."""

from stormlog.plugin import CallHistory

JIT = {
    "shape": "Pad the inputs to one length or to a few buckets, such as powers of two, and mask"
    " the padding.",
    "dtype": "Convert the input to one dtype before the call, with jnp.asarray(x, dtype).",
    "static_argument": "Pass the value as an ordinary argument: take it out of static_argnums,"
    " static_argnames or the pytree's static fields. If it must be static, keep it to a few"
    " values that compare equal by __eq__ and __hash__.",
    "new_function": "Call jax.jit once, outside the loop, and pass what changes as an argument"
    " rather than through a lambda, a partial or a closure.",
    "other": "Look for a sharding, a device or a setting that changes, or for jax.clear_caches()."
    " JAX_EXPLAIN_CACHE_MISSES=1 gives JAX's own account.",
    "new_session": CallHistory.NEW_SESSION_ADVICE,
}

# A library, such as Keras, called jax.jit for the user.
LIBRARY = {
    **JIT,
    "new_function": "Build and compile the model, or whatever else makes this function, once,"
    " outside the loop, and reuse it.",
}

# BrainState's StatefulFunction keeps a cache of traces, with the same keys as jax.jit's.
STATEFUL = {
    **JIT,
    "new_function": "Make the StatefulFunction once, outside the loop, and reuse it.",
    "other": "Look for a State whose shape or dtype changes, for clear_cache(), or for more"
    " signatures than the cache holds.",
}

# Outside jax.jit, each operation is compiled by itself.
EAGER = {
    **JIT,
    "shape": "JAX compiles each operation for each new shape. Pad to a few shapes, or do this part"
    " in NumPy. To collect results, keep a list and concatenate it once.",
    "static_argument": "JAX compiles each operation for each new size or slice. Keep the size"
    " fixed and use a mask or lax.dynamic_slice, or do this part in NumPy.",
    "new_function": "Outside jax.jit, control flow is compiled again for each new function or"
    " closure. Define its body once, or move the call into a jitted function.",
}
