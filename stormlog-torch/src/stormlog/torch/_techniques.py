"""Find evidence of the ways of saving memory that the job uses already."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from stormlog.plugin import FrameworkCollector, Technique, TechniqueSeen
from stormlog.torch._attributes import attributes, module_of, mro_of, name_of
from stormlog.torch._storages import is_parameter

_CALLED = "__dynamo_disable"
# By package and class, those whose every instance is evidence.
_CLASSES: dict[tuple[str, str], Technique] = {
    ("torch", "_CheckpointFrame"): "checkpointing",
    ("torch", "CheckpointWrapper"): "checkpointing",
    ("torch", "OffloadWrapper"): "offloading",
    ("torch", "save_on_cpu"): "offloading",
    ("torch", "ZeroRedundancyOptimizer"): "sharding",
    ("deepspeed", "DeepSpeedZeroOptimizer"): "sharding",
    ("deepspeed", "DeepSpeedZeroOptimizer_Stage3"): "sharding",
}
# Those with a setting, which is on when it is True or above 1.
_SETTINGS: dict[tuple[str, str], tuple[str, Technique]] = {
    ("torch", "autocast"): ("_enabled", "low_precision"),
    # Transformers and Diffusers set it. A compiled model's graph shows no checkpoints.
    ("torch", "Module"): ("gradient_checkpointing", "checkpointing"),
    ("transformers", "TrainingArguments"): ("gradient_accumulation_steps", "accumulation"),
    ("lightning", "Trainer"): ("accumulate_grad_batches", "accumulation"),
    ("pytorch_lightning", "Trainer"): ("accumulate_grad_batches", "accumulation"),
}


class Checkpointing(FrameworkCollector):
    """Between two steps no checkpoint exists, so a census may well miss them."""

    module_name, measures = "torch.utils.checkpoint", "the use of checkpointing"

    def attach(self, module: Any) -> None:
        # The decorator of `checkpoint` notes its first call on the function that it wraps.
        notes = getattr(getattr(module.checkpoint, "__wrapped__", None), "__dict__", {})
        # A call before the recording began says nothing of this job.
        self._notes = {} if _CALLED in notes else notes

    def read(self, module: Any) -> None:
        if _CALLED in self._notes:
            self.sink.declare(TechniqueSeen(name="checkpointing"))
            self.module = None


def reader(torch: Any, cls: type) -> Callable[[object], Iterable[Technique]] | None:
    if issubclass(cls, torch.Tensor):
        return partial(_of_tensor, torch)
    # Reentrant checkpointing, be it PyTorch's or one of its many copies.
    if issubclass(cls, torch._C._FunctionBase) and "checkpoint" in name_of(cls).lower():
        return lambda node: ["checkpointing"]
    for base in mro_of(cls):
        key = module_of(base).partition(".")[0], name_of(base)
        if key in _CLASSES:
            return lambda obj: [_CLASSES[key]]
        if key in _SETTINGS:
            return partial(_of_setting, *_SETTINGS[key])
    return None


def of_saved(torch: Any, data: object, unpack_hook: object) -> Iterator[Technique]:
    if type(unpack_hook) is FunctionType and unpack_hook.__qualname__.startswith("save_on_cpu."):
        yield "offloading"
    # What a hook has packed may be in another precision than the job computes in.
    if unpack_hook is None and data is not None and _is_low_precision(torch, data):
        yield "low_precision"


def _of_setting(name: str, technique: Technique, obj: object) -> list[Technique]:
    value = attributes(obj).get(name)
    return [technique] if value is True or (type(value) is int and value > 1) else []


def _of_tensor(torch: Any, tensor: Any) -> list[Technique]:
    found: list[Technique] = []
    with torch._C.DisableTorchFunction():
        is_weight = is_parameter(torch, tensor)
        # Data may be stored in half precision, and converted before use.
        is_computed_with = is_weight or torch._C.TensorBase.requires_grad.__get__(tensor)
        if is_computed_with and _is_low_precision(torch, tensor):
            found.append("low_precision")
        if is_weight and _is_shard(torch, tensor):
            found.append("sharding")
    return found


def _is_low_precision(torch: Any, tensor: object) -> bool:
    dtype = torch._C.TensorBase.dtype.__get__(tensor)
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


def _is_shard(torch: Any, parameter: Any) -> bool:
    """A DTensor may be a replica, and FSDP may have one rank or the strategy NO_SHARD."""
    own = attributes(parameter)
    local: Any
    if module_of(type(parameter)).startswith("torch.distributed."):
        local, whole = own.get("_local_tensor"), torch._C.TensorBase.size(parameter)
    else:
        local, whole = own.get("_local_shard"), own.get("_unpadded_unsharded_size")
    if not (type(local) is torch.Tensor and type(whole) is torch.Size):
        return False
    return bool(local.numel() < whole.numel())
