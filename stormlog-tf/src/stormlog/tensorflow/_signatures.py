"""Turn the types that tf.function traced for into text, and each change into a remedy."""

import re
from typing import Any

from stormlog.plugin import Arguments, CallHistory

ADVICE = {
    "shape": "Give tf.function an input_signature with None for the dimension that varies, or"
    " reduce_retracing=True, or pad the inputs to a few shapes. Pass a list as one tensor.",
    "dtype": "Convert the input to one dtype before the call, with tf.cast.",
    "python_scalar": "Pass the value as a tensor, tf.constant(value), or keep it in a tf.Variable.",
    "static_argument": "tf.function keeps a graph for each Python object that it is given. Pass"
    " tensors, or create the object once, outside the loop.",
    "new_function": "Call tf.function once, outside the loop, and pass what changes as a tensor"
    " rather than through a lambda, a partial or a closure. A method is traced for each instance.",
    "other": "Look for a tf.device or a distribution strategy that changes, or for an argument that"
    " is a new tf.Variable or a new object each time.",
    "new_session": CallHistory.NEW_SESSION_ADVICE,
}
KERAS_ADVICE = {
    **ADVICE,
    "shape": "Pad the inputs to a few shapes.",
    "new_function": "Keras traces again for each new model and after each compile(). Build or load"
    " the model once, outside the loop. If each round needs its own, call"
    " keras.backend.clear_session() between them.",
}

_SHORT_DTYPE = re.compile(r"^(b?f|i|u|c)[a-z]+(?=\d)")
_DEEPEST = 12


def arguments_of(function_type: Any, history: CallHistory) -> Arguments:
    arguments: Arguments = {}
    for name, parameter in function_type.parameters.items():
        arguments |= _described(name, parameter.type_constraint, history, 0)
    return arguments


def _described(name: str, traced: Any, history: CallHistory, depth: int) -> Arguments:
    kind = type(traced)
    # The user's own trace types and extension types could run the user's code.
    if depth > _DEEPEST or not (kind in (tuple, dict) or kind.__module__.startswith("tensorflow.")):
        return {name: ("static_argument", kind.__name__)}
    if parts := _parts(traced):
        arguments: Arguments = {}
        for suffix, part in parts.items():
            arguments |= _described(name + suffix, part, history, depth + 1)
        return arguments
    if kind.__name__ == "Literal":
        scalar = type(traced.value) in (int, float, bool, str, bytes)
        described = history.static(name, traced.value)
        return {name: ("python_scalar", described[name][1])} if scalar else described
    if kind.__name__ == "Weakref":
        return history.static(name, traced._ref())
    if hasattr(traced, "shape") and hasattr(traced, "dtype"):
        sizes = ["..."] if traced.shape.rank is None else traced.shape.as_list()
        dtype = _SHORT_DTYPE.sub(r"\1", traced.dtype.name)
        return {name: ("shape", f"{dtype}[{','.join(map(str, sizes))}]")}
    return {}


def _parts(traced: Any) -> dict[str, Any]:
    match type(traced).__name__:
        case "Tuple":
            return _parts(traced.components)
        case "List":
            return _parts(traced.components_tuple)
        case "NamedTuple":
            fields = zip(traced.attribute_names, traced.attributes.components, strict=True)
            return {f".{field}": part for field, part in fields}
        case "Attrs":
            return _parts(traced.named_attributes)
        case "Dict":
            return _parts(dict(traced.mapping))
        case "DatasetSpec" | "IteratorSpec":
            return {"": traced._element_spec}
        case "tuple":
            return {f"[{index}]": part for index, part in enumerate(traced)}
        case "dict":
            return {
                f"[{key!r}]" if type(key) in (str, int) else f"[key {index}]": part
                for index, (key, part) in enumerate(traced.items())
            }
    return {}
