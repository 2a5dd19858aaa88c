"""Measure TensorFlow's tensors and variables, without running an operation."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stormlog._lazy import loaded
from stormlog.plugin import HOST, Buffer, Contents, Inspector, Role
from stormlog.tensorflow._caches import DATA_CACHE, is_in_memory
from stormlog.tensorflow._devices import accelerators

_NATIVE_ADVICE = (
    "TensorFlow keeps a kernel for each input shape (TF_ENABLE_ONEDNN_OPTS=0 stops oneDNN's), and"
    " a GradientTape that stays open keeps every operation that it has seen."
)
_ROLES: tuple[tuple[str, str, Role], ...] = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer", "optimizer state"),
    ("keras.src.backend.common.variables", "Variable", "parameters"),
    ("tensorflow.python.ops.resource_variable_ops", "BaseResourceVariable", "parameters"),
)


def _inherits(cls: type, module: str, name: str) -> bool:
    # `issubclass` would ask an abstract base class, and through it the job's classes.
    base = loaded(module, name)
    return isinstance(base, type) and type.__subclasscheck__(base, cls)


class Tensors(Inspector):
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        if "tensorflow" not in sys.modules:
            return None
        if cls is loaded("tensorflow.python.framework.ops", "EagerTensor"):
            return self._read_tensor
        if cls is loaded("tensorflow.python.ops.resource_variable_ops", "ResourceVariable"):
            return self._read_variable
        if cls is loaded("tensorflow.python.data.ops.cache_op", "CacheDataset"):
            return lambda dataset: Contents(native=DATA_CACHE if is_in_memory(dataset) else None)
        # A traced graph has no data, and many thousands of objects.
        if _inherits(cls, "tensorflow.python.framework.ops", "Graph"):
            return lambda graph: Contents(referents={})
        return None

    def role(self, cls: type) -> Role | None:
        if "tensorflow" not in sys.modules and "keras" not in sys.modules:
            return None
        return next((role for module, name, role in _ROLES if _inherits(cls, module, name)), None)

    def native_advice(self) -> str | None:
        return _NATIVE_ADVICE if "tensorflow" in sys.modules else None

    def _read_tensor(self, tensor: Any) -> Contents:
        # With asynchronous execution, even a tensor's shape is waited for.
        if _context().is_async() or not _has_data(tensor) or not _is_plain(tensor.dtype):
            return Contents(referents={})
        size = math.prod(tensor._shape_tuple()) * tensor.dtype.size
        device = self._name(tensor.backing_device)
        address: object = ("tensorflow", tensor._id)
        if device == HOST and size:
            # Only NumPy's view of it has the address, by which aliases count once.
            with suppress(BufferError, TypeError, ValueError):
                view = sys.modules["numpy"].frombuffer(tensor, "u1")
                address = view.__array_interface__["data"][0]
        buffer = Buffer(device=device, address=address, size_bytes=size)
        return Contents(buffers=[buffer], referents={})

    def _read_variable(self, variable: Any) -> Contents:
        fields = vars(variable)
        handle, shape, dtype = fields.get("_handle"), fields.get("_shape"), fields.get("_dtype")
        # A variable of a graph has no device yet, and one being created has no fields.
        if not hasattr(handle, "backing_device") or shape is None or not _is_plain(dtype):
            return Contents(referents={})
        size = (shape.num_elements() or 0) * dtype.size
        address = ("tensorflow", handle._id)
        buffer = Buffer(device=self._name(handle.device), address=address, size_bytes=size)
        return Contents(buffers=[buffer], referents={})

    def _name(self, device: str) -> str:
        part = device.rpartition("device:")[2]
        if part.startswith("CPU"):
            return HOST
        if not self._names:
            found = accelerators(_context())
            self._names = {part: one.device.name for one in found for part in one.parts}
        return self._names.get(part, part.lower())


def _context() -> Any:
    return loaded("tensorflow.python.eager.context", "context_safe")()


def _has_data(tensor: Any) -> bool:
    """A tensor exists before its value has been converted. Any other question would crash then."""
    try:
        return bool(tensor.backing_device)
    except ValueError:
        return False


def _is_plain(dtype: Any) -> bool:
    """Strings, resources and variants have no fixed size."""
    return dtype is not None and bool(dtype.is_numeric or dtype.is_bool)
