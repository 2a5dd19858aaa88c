"""Show a script a machine with CUDA GPUs or with none, and keep it off the real ones.

PyTorch's own code sees no GPU, and the stand-ins of gpu.py. All other code sees CUDA.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stormlog.plugin import patched
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.ledger import Ledger
from stormlog.torch._estimate.values import Unsupported

_TORCH, _OURS = (os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
# What a pretended GPU says of itself, and the driver's numbers for those attributes.
_CARD = {"total_memory": 80 * 2**30, "major": 8, "minor": 0, "multi_processor_count": 108}
_ATTRIBUTES = {"major": 75, "minor": 76, "multi_processor_count": 16}
_TENSOR_TYPES = ("Bool", "Byte", "Double", "Float", "Half", "Int", "Long")
_NO_EFFECT = (
    *("mark", "range_pop", "range_push"),
    *("init", "ipc_collect", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("reset_max_memory_cached", "reset_peak_memory_stats", "set_per_process_memory_fraction"),
    *("set_rng_state", "set_rng_state_all", "set_stream", "synchronize", "set_device_index"),
)


class _Queue:
    """A stream or an event. All work is done in order, at once."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __enter__ = __exit__ = record = synchronize = wait = wait_event = wait_stream = __init__

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: object) -> float:
        return 1.0


class Machine:
    def __init__(self, device: str | None, ledger: Ledger, fail: Callable[[str], NoReturn]) -> None:
        self._device, self._ledger, self._fail = device, ledger, fail
        self._has_real_gpu = not device and torch.cuda.is_available() and torch.cuda.device_count()
        # It is asked again each time, since a script may hide GPUs from itself.
        self._count = torch.cuda.device_count
        self._was_refused = False

    def notes(self) -> Iterator[str]:
        if self._was_refused and not self._device and not self.has_used_gpu():
            yield "The script asked for CUDA, and there is none here. For a GPU, add --device cuda."

    def has_used_gpu(self) -> bool:
        return any(map(gpu.is_gpu, self._ledger.accounts))

    def gpus(self) -> int:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        if self._device == "cuda":
            return ranks or 1
        return (ranks or self._count()) if self._has_real_gpu else 0

    def _gpus_seen(self) -> int:
        if _is_asked_from_inside():
            return 0
        count = self.gpus()
        self._was_refused |= not count
        return count

    def _refuse(self) -> NoReturn:
        # The script would wait for ever on a thread that died of an error.
        if threading.current_thread() is not threading.main_thread():
            self._fail("an estimate cannot follow a second thread onto the GPU.")
        raise Unsupported("this needs a real GPU.")

    def _bytes(self, name: str) -> Callable[..., int]:
        def read(*_: object, **__: object) -> int:
            accounts = (each for at, each in self._ledger.accounts.items() if gpu.is_gpu(at))
            return max((getattr(account, name) for account in accounts), default=0)

        return read

    def _answers(self) -> dict[str, Any]:
        """By name, for whichever of PyTorch's modules has a function of that name."""
        used, peak = self._bytes("_used_bytes"), self._bytes("peak_bytes")
        card = _card(is_real=bool(self._has_real_gpu))

        def always(answer: object) -> Callable[..., object]:
            return lambda *_, **__: answer

        def accelerator(*_: object, **__: object) -> Any:
            return torch.device("cuda") if self._gpus_seen() else None

        return {
            **dict.fromkeys(_NO_EFFECT, always(None)),
            **dict.fromkeys(("memory_allocated", "memory_reserved", "memory_cached"), used),
            **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
            **dict.fromkeys(("Event", "Stream", "current_stream", "default_stream"), _Queue),
            **dict.fromkeys(("device", "device_of", "stream", "device_index"), _Queue),
            **dict.fromkeys(("current_device_index", "utilization"), always(0)),
            "is_available": lambda: self._gpus_seen() > 0,
            "device_count": self._gpus_seen,
            "current_accelerator": accelerator,
            "is_current_stream_capturing": always(False),
            "get_device_properties": always(card),
            "get_device_name": always(card.name),
            "get_device_capability": always((card.major, card.minor)),
            "mem_get_info": lambda *_, **__: (card.total_memory - used(), card.total_memory),
            "memory_stats": lambda *_, **__: defaultdict(int),
            "memory_summary": always(""),
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            "_lazy_init": self._refuse,
        }

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        modules = [torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.nvtx]
        modules += filter(None, [getattr(torch, "accelerator", None)])
        replaced = [
            *(
                (m, name, f)
                for name, f in self._answers().items()
                for m in modules
                if name in vars(m)
            ),
            (FakeTensor, "device", _shown_device(FakeTensor.device)),
            (FakeTensor, "is_cuda", property(lambda tensor: tensor.device.type == "cuda")),
            (FakeTensor, "record_stream", _Queue.wait),
            (torch, "Generator", _Generator),
            *(
                (torch.cuda, f"{kind}Tensor", _tensor_type(f"{kind}Tensor"))
                for kind in _TENSOR_TYPES
            ),
            *((torch, name, _for_stand_in(getattr(torch, name))) for name in _OF_AUTOCAST),
        ]
        if self._device:
            replaced.append((torch.backends.mps, "is_available", functools.cache(lambda: False)))
        if self._device == "cuda":
            replaced.append((torch.backends.cuda, "is_built", lambda: not _is_asked_from_inside()))
            replaced.append((torch.version, "cuda", torch.version.cuda or "12.8"))
        with contextlib.ExitStack() as stack:
            for each in replaced:
                stack.enter_context(patched(*each))
            yield


_OF_AUTOCAST = ("is_autocast_enabled", "get_autocast_dtype")


def _for_stand_in(function: Callable[[str], Any]) -> Callable[..., Any]:
    def ask(device_type: str = "cuda") -> Any:
        is_gpu = device_type == "cuda" and not _is_asked_from_inside()
        return function("cpu" if is_gpu else device_type)

    return ask


def _shown_device(original: Any) -> property:
    def device(tensor: Any) -> Any:
        found = original.__get__(tensor)
        if not gpu.is_gpu(found) or _is_asked_from_inside(_OURS):
            return found
        return torch.device("cuda", found.index)

    return property(device, original.fset)


def _tensor_type(name: str) -> type:
    """Such as `torch.cuda.FloatTensor`, which older scripts call."""

    def make(_kind: type, *args: Any) -> Any:
        return getattr(torch, name)(*args).cuda()

    return type(name, (), {"__module__": "torch.cuda", "__new__": make})


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """One for CUDA would open the device."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu")


def _is_asked_from_inside(*others: str) -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code.co_filename.startswith((_TORCH, *others))


def _card(*, is_real: bool) -> SimpleNamespace:
    """The driver describes a real one without creating a context on it."""
    card = SimpleNamespace(name="Pretended GPU", **_CARD)
    with contextlib.suppress(OSError, AttributeError):
        driver, device, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
        if not is_real or driver.cuDeviceGet(ctypes.byref(device), 0):
            return card
        if not driver.cuDeviceTotalMem_v2(ctypes.byref(size), device):
            card.total_memory = size.value
        for name, attribute in _ATTRIBUTES.items():
            if not driver.cuDeviceGetAttribute(
                ctypes.byref(n := ctypes.c_int()), attribute, device
            ):
                setattr(card, name, n.value or _CARD[name])
        if not driver.cuDeviceGetName(text := ctypes.create_string_buffer(256), 256, device):
            card.name = text.value.decode(errors="replace")
    return card
