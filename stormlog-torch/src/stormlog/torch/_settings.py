"""Read the settings that a remedy may name, from the objects of PyTorch and its trainers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from stormlog.plugin import Location, Settings, calls_to
from stormlog.torch._attributes import attributes, module_of, mro_of, name_of
from stormlog.torch._storages import is_wrapper

Reader = Callable[[object], Iterator[Settings]]
Lines = tuple[Location, ...]

# By package and class.
_CONTAINERS = ("torch", "Sequential"), ("torch", "ModuleList")
_NAMES = {
    ("torch", "DataLoader"): ("batch_size", "num_workers", "prefetch_factor"),
    ("transformers", "TrainingArguments"): (
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
        "gradient_accumulation_steps",
    ),
    ("lightning", "Trainer"): ("accumulate_grad_batches",),
    ("pytorch_lightning", "Trainer"): ("accumulate_grad_batches",),
}


def reader(cls: type) -> Reader | None:
    """A job may hold thousands of loaders, so their lines are looked for once."""
    for base in mro_of(cls):
        key = module_of(base).partition(".")[0], name_of(base)
        if key in _CONTAINERS:
            return _of_container
        if key == ("torch", "Optimizer"):
            return partial(_of_optimizer, calls_to(name_of(cls)))
        if key in _NAMES:
            return partial(_of_names, key[1], _NAMES[key], calls_to(key[1]))
    return None


def _numbers(values: object, *names: str) -> dict[str, int]:
    found = {name: values.get(name) for name in names} if type(values) is dict else {}
    return {name: int(v) for name, v in found.items() if type(v) is int or type(v) is bool}


def _of_names(of: str, names: Sequence[str], lines: Lines, obj: object) -> Iterator[Settings]:
    yield Settings(of=of, values=_numbers(attributes(obj), *names), lines=lines)


def _of_optimizer(lines: Lines, optimizer: object) -> Iterator[Settings]:
    # Accelerate and Lightning wrap one in another, which has no defaults of its own.
    if "defaults" in (own := attributes(optimizer)) and "optimizer" not in own:
        values = _numbers(own["defaults"], "fused", "foreach")
        values["trained_bytes"] = _trained_bytes(own.get("param_groups", ()))
        name = name_of(type(optimizer))
        yield Settings(of="optimizer", name=name, values=values, lines=lines)


def _trained_bytes(groups: Any) -> int:
    """What its gradients will take. A wrapper of tensors, such as a shard, is left out."""
    torch = sys.modules["torch"]
    weights = [w for g in groups if type(g) is dict for w in g.get("params", ())]
    with torch._C.DisableTorchFunction():
        plain = (
            w for w in weights if issubclass(type(w), torch.Tensor) and not is_wrapper(torch, w)
        )
        return sum(w.numel() * w.element_size() for w in plain if w.requires_grad)


def _of_container(container: object) -> Iterator[Settings]:
    own = attributes(container)
    if issubclass(type(modules := own.get("_modules")), dict) and modules:
        repeats = max(Counter(map(id, map(type, dict.values(modules)))).values())
        yield Settings(of="blocks", values={"repeats": repeats, **_numbers(own, "training")})
