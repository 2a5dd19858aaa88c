"""Turn Dynamo's account of a failed guard into a cause and a remedy."""

import re

from stormlog.plugin import redact_code, redact_keys

_LONGEST_DETAIL = 160
_NUMBER = r"-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf|nan)"

# The first that matches decides.
_CAUSES = {
    "dtype": r"dtype mismatch",
    "shape": r"(?:size|stride|rank) mismatch|\.(?:size|stride)\(\)\[|\blen\(",
    "new_function": r"got deallocated|___check_obj_id|___check_type_id|__code__|BACKEND_MATCH",
    "other": r"^tensor |GLOBAL_STATE",
    "python_scalar": rf"(?:[=!<>]=|[<>]) {_NUMBER}$|^{_NUMBER} (?:[=!<>]=|[<>]) ",
    "static_argument": r" == | is (?:not )?(?:None|True|False)|___dict_contains|\.keys\(",
}

ADVICE = {
    "shape": "Pad or bucket the inputs to a few shapes, or mark the dimension that varies with"
    " torch._dynamo.mark_dynamic(x, dim). With dynamic=False, every new shape is compiled.",
    "dtype": "Convert the input to one dtype before the call.",
    "python_scalar": "Pass the number as a tensor, torch.tensor(value), or keep it in a buffer"
    " that you update in place. For a learning rate, give the optimizer lr=torch.tensor(lr).",
    "static_argument": "Keep this value out of the compiled function, or move the code that reads"
    " it into a function marked @torch.compiler.disable.",
    "new_function": "Create the function, module or backend once, outside the loop, and reuse it.",
    "other": 'Run with TORCH_LOGS="recompiles" to see every guard that fails.',
}


def explain(reason: str) -> tuple[str, str | None]:
    """The cause and a short detail, from a reason such as "0/1: n == 3  # x * n  # a.py:7"."""
    guard = re.sub(r"^\S*\d+/\d+\S*:\s*", "", reason.strip().partition("\n")[0])
    guard = re.split(r"\s+# ", guard)[0].strip()
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    cause = next((cause for cause, sign in _CAUSES.items() if re.search(sign, guard)), "other")
    if not guard:
        return cause, None
    if cause == "new_function" and (checked := re.search(r"___check_(\w+)_id\((.+?), \d+", guard)):
        guard = f"{checked[2]} is {'another object' if checked[1] == 'obj' else 'of another type'}"
    elif guard.startswith("BACKEND_MATCH"):
        guard = "the backend is another object"
    elif not re.search(r"mismatch|deallocated|changed|failure|Unable", guard):
        guard = f"{guard} no longer holds"
    guard = redact_keys(guard)
    # A tensor's guard has no values, and the quotes in it are around a name.
    if not guard.startswith("tensor '"):
        guard = redact_code(guard, is_source=False)
    return cause, guard[:_LONGEST_DETAIL]
