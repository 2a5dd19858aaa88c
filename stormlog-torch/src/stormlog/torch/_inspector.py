"""Measure tensors by their storage, and follow what autograd saves."""

import gc
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from stormlog.plugin import (
    Buffer,
    Contents,
    GraphNode,
    Inspector,
    Outline,
    Role,
    Settings,
    Technique,
)
from stormlog.torch import _settings, _snapshots, _techniques
from stormlog.torch._attributes import attributes, module_of, name_of
from stormlog.torch._dynamo import keep_from_compiling
from stormlog.torch._hook_stores import stores
from stormlog.torch._saved_tensors import opened
from stormlog.torch._storages import buffers, is_parameter, is_wrapper

# The sequence number that every AccumulateGrad has.
_LEAF = 2**64 - 1
_CHECKPOINT = "torch.utils.checkpoint"
# Where FSDP, DeepSpeed and Megatron keep more of a parameter, or its gradient.
_PARAMETER_PARTS: dict[str, Role] = {
    "_local_shard": "parameters",
    "_mp_shard": "parameters",
    "_full_param_padded": "parameters",
    "_full_prec_full_param_padded": "parameters",
    "ds_tensor": "parameters",
    "_saved_grad_shard": "gradients",
    "_cpu_grad": "gradients",
    "main_grad": "gradients",
}


def _torch() -> Any:
    """The module, once the job has finished importing it."""
    torch = sys.modules.get("torch")
    namespace = object.__getattribute__(torch, "__dict__") if torch else {}
    importing = getattr(namespace.get("__spec__"), "_initializing", False)
    return torch if "_C" in namespace and not importing else None


class Tensors(Inspector):
    attribute_tables = ("_modules", "_parameters", "_buffers")

    def __init__(self) -> None:
        # By the class of autograd node, the attributes that give what it saved without unpacking.
        self._saved_names: dict[str, list[str]] = {}

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        torch = _torch()
        # They hold no data, but would pass for native objects of unknown size.
        if torch and any(cls is small for small in (torch.device, torch.dtype, torch.layout)):
            return lambda small: Contents(referents={})
        if torch and _is_checkpoint(cls):
            return lambda frame: Contents(graph=frame)
        return partial(_read, torch) if torch and issubclass(cls, torch.Tensor) else None

    def shape(self, array: Any) -> tuple[int, ...] | None:
        torch = _torch()
        if type(array) is not torch.Tensor or is_wrapper(torch, array) or array.is_nested:
            return None
        with torch._C.DisableTorchFunction():
            return tuple(array.size())

    def outline(self, array: Any) -> Outline | None:
        torch = _torch()
        if not issubclass(type(array), torch.Tensor) or is_wrapper(torch, array):
            return None
        base = torch._C.TensorBase
        with torch._C.DisableTorchFunction():
            shape = None if base.is_nested.__get__(array) else tuple(base.size(array))
            return Outline(shape=shape, dtype=str(base.dtype.__get__(array)).removeprefix("torch."))

    def allocation_stacks(self) -> Mapping[tuple[str, Hashable], _snapshots.Stack]:
        return _snapshots.stacks_of_blocks(torch) if (torch := _torch()) else {}

    def role(self, cls: type) -> Role | None:
        if (torch := _torch()) is None:
            return None
        if issubclass(cls, torch.optim.Optimizer):
            return "optimizer state"
        # A running function has names for a custom function's context, and for a checkpoint's.
        is_context = issubclass(cls, torch.autograd.function.FunctionCtx)
        return "activations" if is_context or module_of(cls) == _CHECKPOINT else None

    def technique_reader(self, cls: type) -> Callable[[object], Iterable[Technique]] | None:
        return _techniques.reader(torch, cls) if (torch := _torch()) else None

    def settings_reader(self, cls: type) -> Callable[[object], Iterable[Settings]] | None:
        return _settings.reader(cls)

    def graph_node(self, node: Any) -> GraphNode:
        torch = _torch()
        with torch._C.DisableTorchFunction():
            if _is_checkpoint(type(node)):
                # Before 2.13 its inputs are saved by a node of their own, `input_saver`.
                inputs = attributes(node).get("saved_args", ())
                saved = [one for one in inputs if type(one) is torch._C._autograd.SavedTensor]
                return _node(torch, None, saved, [], [])
            is_custom = issubclass(type(node), torch._C._FunctionBase)
            # A custom function's node has the user's class, and a built-in one's has no base class.
            cls = torch._C._FunctionBase if is_custom else type(node)
            if (order := cls._sequence_nr(node)) == _LEAF:
                return GraphNode(order=None, buffers=_leaf_buffers(torch, node))
            saved = []
            for name in self._names(cls):
                with suppress(RuntimeError):  # freed by a backward pass
                    found = getattr(cls, name).__get__(node)
                    saved += found if type(found) is tuple else [found]
            inputs = [
                source for source, _ in cls.next_functions.__get__(node) if source is not None
            ]
            return _node(torch, order + 1, saved, inputs, [node] if is_custom else [])

    def _names(self, cls: type) -> list[str]:
        # `_saved_*` would run the job's unpack hooks, and so recompute a checkpoint.
        if cls.__name__ not in self._saved_names:
            self._saved_names[cls.__name__] = [n for n in dir(cls) if n.startswith("_raw_saved_")]
        return self._saved_names[cls.__name__]

    def shield(self, code: CodeType) -> None:
        if torch := _torch():
            keep_from_compiling(torch, code)


def _is_checkpoint(cls: type) -> bool:
    return name_of(cls) == "_CheckpointFrame" and module_of(cls) == _CHECKPOINT


def _node(
    torch: Any, order: int | None, saved: list[Any], inputs: list[Any], kept: list[object]
) -> GraphNode:
    contents = [opened(torch, one) for one in saved if one is not None]
    own: list[Buffer] = []
    containers: list[object] = []
    techniques: list[Technique] = []
    for data, hook in filter(None, contents):
        techniques += _techniques.of_saved(torch, data, hook)
        if hook is not None:
            kept += (data, hook)
            containers += stores(torch, hook, data)
        elif data is not None:
            own += buffers(torch, data, "activations" if _is_computed(torch, data) else None)
    return GraphNode(
        order=order,
        buffers=own,
        inputs=inputs,
        kept=kept,
        stores=containers,
        techniques=techniques,
        is_partial=not all(contents),
    )


def _is_computed(torch: Any, tensor: Any) -> bool:
    """A view of a weight or of a batch is not."""
    base = torch._C.TensorBase
    viewed = base._base.__get__(tensor)
    return not base.is_leaf.__get__(tensor if viewed is None else viewed)


def _read(torch: Any, tensor: Any) -> Contents:
    try:
        return _contents(torch, tensor)
    except RuntimeError as error:
        # Before 2.10 the garbage collector still lists one that another thread has begun to free.
        if "undefined tensor" in str(error):
            return Contents(referents={})
        raise


def _contents(torch: Any, tensor: Any) -> Contents:
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        graph, is_leaf = _graph(base, tensor)
        is_weight = is_parameter(torch, tensor)
        role: Role | None = "parameters" if is_weight else "activations" if graph else None
        found = buffers(torch, tensor, role)
        # Asking any other tensor for its gradient prints a warning.
        may_have_one = is_leaf or base.retains_grad.__get__(tensor)
        if may_have_one and (gradient := base.grad.__get__(tensor)) is not None:
            found += buffers(torch, gradient, "gradients")
        referents = _attributes(tensor) if type(tensor) is torch.Tensor else attributes(tensor)
        for name, part in list(referents.items()):
            if not issubclass(type(part), torch.Tensor):
                continue
            if is_weight and name in _PARAMETER_PARTS:
                found += buffers(torch, referents.pop(name), _PARAMETER_PARTS[name])
            # It has been counted as the wrapper's own, but may have a graph beside the wrapper's.
            elif is_wrapper(torch, tensor) and not base.requires_grad.__get__(part):
                del referents[name]
        if hooks := base._backward_hooks.__get__(tensor):
            referents["_backward_hooks"] = hooks
    return Contents(buffers=found, referents=referents, graph=graph)


def _graph(base: Any, tensor: Any) -> tuple[Any, bool]:
    """The node that it keeps alive, and whether it is known to be a leaf."""
    if not base.requires_grad.__get__(tensor):
        return None, True
    # Asking a view whose data has changed would make it a new node, numbered on our thread. That
    # changes the order of the job's backward pass, and so the rounding of its gradients.
    if (viewed := base._base.__get__(tensor)) is not None and base._version.__get__(tensor):
        return base.grad_fn.__get__(viewed), False
    graph = base.grad_fn.__get__(tensor)
    return graph, graph is None


def _attributes(obj: object) -> dict[str, Any]:
    """`vars` would give a dict to every tensor that has none."""
    found = (referent for referent in gc.get_referents(obj) if type(referent) is dict)
    return {key: value for key, value in next(found, {}).items() if type(key) is str}


def _leaf_buffers(torch: Any, node: Any) -> list[Buffer]:
    # A node that only raises an error, as a compiled function's may, has no number either.
    leaf = getattr(node, "variable", None)
    # Every step's graph ends in the same parameters, which the model holds anyway.
    return [] if leaf is None or is_parameter(torch, leaf) else list(_read(torch, leaf).buffers)
