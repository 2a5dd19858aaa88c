"""Measure TensorFlow's tensors and variables, without running an operation."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stormlog.plugin import HOST, Buffer, Contents, Inspector, PrivateClass, Role
from stormlog.tensorflow._caches import CACHE, DATA_CACHE, is_in_memory
from stormlog.tensorflow._devices import named_devices
from stormlog.tensorflow._executors import current_context, may_be_pending

_OPS, _VARIABLES = "tensorflow.python.framework.ops", "tensorflow.python.ops.resource_variable_ops"
_TENSOR = PrivateClass(_OPS, "EagerTensor", "what holds TensorFlow's tensors")
_VARIABLE = PrivateClass(_VARIABLES, "ResourceVariable", "what holds TensorFlow's variables")
_GRAPH = PrivateClass(_OPS, "Graph", "what holds memory near TensorFlow's graphs")
_ROLE = "the roles of TensorFlow's and Keras's variables"
_ROLES: dict[PrivateClass, Role] = {
    PrivateClass("keras.src.optimizers.base_optimizer", "BaseOptimizer", _ROLE): "optimizer state",
    PrivateClass("keras.src.backend.common.variables", "Variable", _ROLE): "parameters",
    PrivateClass(_VARIABLES, "BaseResourceVariable", _ROLE): "parameters",
}
CLASSES = (_TENSOR, _VARIABLE, _GRAPH, CACHE, *_ROLES)


def _inherits(cls: type, internal: PrivateClass) -> bool:
    # `issubclass` would ask an abstract base class, and through it the job's classes.
    base = internal.find()
    return isinstance(base, type) and type.__subclasscheck__(base, cls)


class Tensors(Inspector):
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        if "tensorflow" not in sys.modules:
            return None
        if cls is _TENSOR.find():
            return self._read_tensor
        if cls is _VARIABLE.find():
            return self._read_variable
        if cls is CACHE.find():
            return _read_cache
        # A traced graph has no data, and many thousands of objects.
        if _inherits(cls, _GRAPH):
            return lambda graph: Contents(referents={})
        return None

    def shape(self, array: Any) -> tuple[int, ...] | None:
        is_known = type(array) is _TENSOR.find() and not may_be_pending() and _is_here(array)
        return tuple(array._shape_tuple()) if is_known else None

    def role(self, cls: type) -> Role | None:
        if "tensorflow" not in sys.modules and "keras" not in sys.modules:
            return None
        return next((role for base, role in _ROLES.items() if _inherits(cls, base)), None)

    def _read_tensor(self, tensor: Any) -> Contents:
        if may_be_pending() or not _is_here(tensor) or not _is_plain(tensor.dtype):
            return Contents(referents={})
        size = math.prod(tensor._shape_tuple()) * tensor.dtype.size
        device = self._name(tensor.backing_device)
        buffer = Buffer(device=device, address=("tensorflow", tensor._id), size_bytes=size)
        buffer.may_be_shared = size > 0
        buffer.shape, buffer.dtype = tuple(tensor._shape_tuple()), tensor.dtype.name
        if device == HOST and size:
            # Only NumPy's view of it has the address, by which aliases count once.
            with suppress(BufferError, TypeError, ValueError):
                view = sys.modules["numpy"].frombuffer(tensor, "u1")
                buffer.address, buffer.may_be_shared = view.__array_interface__["data"][0], False
        return Contents(buffers=[buffer], referents={})

    def _read_variable(self, variable: Any) -> Contents:
        try:
            handle, shape, dtype = variable.handle, variable.shape, variable.dtype
        except AttributeError:  # it is being created
            return Contents(referents={})
        # A variable of a graph has no device yet.
        if not (hasattr(type(handle), "backing_device") and _is_here(handle) and _is_plain(dtype)):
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
            found = named_devices(current_context())
            self._names = {part: name for _, name, parts in found for part in parts}
        return self._names.get(part, part.lower())


def _read_cache(dataset: Any) -> Contents:
    return Contents(native=DATA_CACHE if is_in_memory(vars(dataset).get("_filename")) else None)


def _is_here(tensor: Any) -> bool:
    """Whether its data is in this process. To read another task's would wait, and fetch it."""
    try:
        task = tensor.backing_device.rpartition("/device:")[0]
    except ValueError:  # its value has yet to be converted, and any other question would crash
        return False
    is_local = task.startswith("/job:localhost/")
    return bool(task) and (is_local or task == current_context().host_address_space())


def _is_plain(dtype: Any) -> bool:
    """Strings, resources and variants have no fixed size."""
    return bool(dtype.is_numeric or dtype.is_bool)
