"""Read the settings that a remedy may name, from the objects of PyTorch and its trainers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from stormlog.plugin import Settings, calls_to
from stormlog.torch._attributes import attributes, module_of, mro_of, name_of
from stormlog.torch._storages import is_wrapper

Reader = Callable[[object], Iterator[Settings]]


def reader(cls: type) -> Reader | None:
    found = (_READERS.get((module_of(b).partition(".")[0], name_of(b))) for b in mro_of(cls))
    return next(filter(None, found), None)


def _numbers(values: object, *names: str) -> dict[str, int]:
    found = {name: values.get(name) for name in names} if type(values) is dict else {}
    return {name: int(v) for name, v in found.items() if type(v) is int or type(v) is bool}


def _plain(of: str, *names: str) -> Reader:
    def read(obj: object) -> Iterator[Settings]:
        yield Settings(of=of, values=_numbers(attributes(obj), *names), lines=calls_to(of))

    return read


def _of_optimizer(optimizer: object) -> Iterator[Settings]:
    # Accelerate and Lightning wrap one in another, which has no defaults of its own.
    if "defaults" in (own := attributes(optimizer)) and "optimizer" not in own:
        values = _numbers(own["defaults"], "fused", "foreach")
        values["trained_bytes"] = _trained_bytes(own.get("param_groups", ()))
        name = name_of(type(optimizer))
        yield Settings(of="optimizer", name=name, values=values, lines=calls_to(name))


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


_READERS: dict[tuple[str, str], Reader] = {
    ("torch", "Optimizer"): _of_optimizer,
    ("torch", "Sequential"): _of_container,
    ("torch", "ModuleList"): _of_container,
    ("torch", "DataLoader"): _plain("DataLoader", "batch_size", "num_workers", "prefetch_factor"),
    ("transformers", "TrainingArguments"): _plain(
        "TrainingArguments",
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
        "gradient_accumulation_steps",
    ),
    ("lightning", "Trainer"): _plain("Trainer", "accumulate_grad_batches"),
    ("pytorch_lightning", "Trainer"): _plain("Trainer", "accumulate_grad_batches"),
}
