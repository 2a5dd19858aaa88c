"""Let a script save fake tensors and load them again, and count what it loads."""

import contextlib
import copy
import functools
import importlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._mode_utils import no_dispatch

from stormlog.plugin import is_installed, patched
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.assumed import address_of
from stormlog.torch._estimate.operations import Operations

_MOST_SAVED_NUMBERS = 2**16


def _revive(shape: Any, dtype: Any, device: str, values: Any, kind: str) -> Any:
    options = {"dtype": dtype, "device": _loaded_to(device)}
    made = torch.empty(shape, **options) if values is None else torch.tensor(values, **options)
    made = made.requires_grad_("trained" in kind)
    return torch.nn.Parameter(made, made.requires_grad) if "parameter" in kind else made


def _loaded_to(saved_from: str) -> Any:
    wanted = getattr(_loading, "map_location", None)
    if isinstance(wanted, dict):
        wanted = wanted.get(saved_from)
    # Nearly every such function keeps its storage on the host.
    return torch.device(gpu.stand_in("cpu" if callable(wanted) else wanted or saved_from))


class _loading:
    """The arguments of the `torch.load` that is running."""

    file: Any = None
    map_location: Any = None


@contextlib.contextmanager
def pretended(operations: Operations) -> Iterator[None]:
    values, save, load = operations.values, torch.save, torch.load
    data_ptr = torch.UntypedStorage.data_ptr

    def reduce(fake: Any, _protocol: int) -> Any:
        device = f"cuda:{fake.device.index}" if gpu.is_gpu(fake.device) else fake.device.type
        is_known = 0 < fake.numel() <= _MOST_SAVED_NUMBERS and values.real(fake) is not None
        kind = "trained " * fake.requires_grad + "parameter" * isinstance(fake, torch.nn.Parameter)
        contents = fake.tolist() if is_known else None
        return _revive, (tuple(fake.shape), fake.dtype, device, contents, kind)

    def save_from_python(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        # Given a path, PyTorch would write from native code, past the scratch folder.
        with _opened(f, "wb") as file:
            save(obj, file, *args, **kwargs)

    def load_fakes(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        with (
            _opened(f, "rb") as file,
            patched(_loading, "file", file),
            patched(_loading, "map_location", map_location),
        ):
            return load(file, "cpu", *args, **kwargs | {"mmap": False})

    def restore(tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if not isinstance(tensor, FakeTensor) or not getattr(storage, "_fake_device", None):
            return tensor
        tensor.fake_device = _loaded_to(str(storage._fake_device))
        offset = getattr(storage, "_checkpoint_offset", None)
        if operations.enter(tensor, "load") and offset and values.is_small(tensor):
            file, position = _loading.file, _loading.file.tell()
            file.seek(offset)
            if data := bytearray(file.read(storage.nbytes())):
                with no_dispatch():
                    values.adopt(tensor, torch.frombuffer(data, dtype=torch.uint8))
            file.seek(position)
        return tensor

    def address(storage: Any) -> int:
        return address_of(storage) if storage.device.type == "meta" else int(data_ptr(storage))

    torch.serialization.add_safe_globals([_revive])
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (
            (FakeTensor, "__reduce_ex__", reduce),
            (torch.UntypedStorage, "data_ptr", address),
            *((owner, "save", save_from_python) for owner in (torch, torch.serialization)),
            *((owner, "load", load_fakes) for owner in (torch, torch.serialization)),
            (torch._utils, "_restore_device_fake_mode", restore),
            # These would read a fake from native code. An export needs the real weights.
            *((owner, "set_rng_state", _skip) for owner in (torch, torch.random)),
            (torch.jit, "save", _skip),
            (torch.onnx, "export", _skip),
            *((torch.jit, name, _saving(getattr(torch.jit, name))) for name in ("script", "trace")),
        ):
            if hasattr(owner, name):
                stack.enter_context(patched(owner, name, replacement))
        if is_installed("safetensors"):
            package, for_torch = map(importlib.import_module, ("safetensors", "safetensors.torch"))
            saver = functools.partial(_save_safetensors, for_torch._TYPES)
            stack.enter_context(patched(for_torch, "save_file", saver))
            opener = functools.partial(_Safetensors, package.safe_open)
            for module in (package, for_torch):
                stack.enter_context(patched(module, "safe_open", opener))
        yield


class _Safetensors:
    """An open file. For a GPU, or unless it maps the file, native code would write into a fake."""

    def __init__(
        self, opener: Any, filename: Any, framework: str, device: Any = "cpu", **_: Any
    ) -> None:
        self._file, self._device = opener(filename, framework), device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_Safetensors":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        tensor = self._file.get_tensor(name)
        return tensor.to(self._device) if isinstance(tensor, torch.Tensor) else tensor

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.keys()}  # noqa: SIM118


def _opened(file: Any, mode: str) -> Any:
    # Our own `open` is the real one, and `Path.open` is the script's.
    is_path = isinstance(file, str | os.PathLike)
    return Path(file).open(mode) if is_path else contextlib.nullcontext(file)


def _skip(*_: object, **__: object) -> None:
    pass


def _saving(compile_: Callable[..., Any]) -> Callable[..., Any]:
    """With TorchScript off, a module comes back as it is, and so without `save`."""

    @functools.wraps(compile_)
    def compile_for_saving(*args: Any, **kwargs: Any) -> Any:
        if isinstance(made := compile_(*args, **kwargs), torch.nn.Module):
            made = copy.copy(made)
            made.save = _skip
        return made

    return compile_for_saving


def _save_safetensors(
    dtypes: dict[str, Any], tensors: dict[str, Any], filename: Any, metadata: Any = None
) -> None:
    """A valid file whose data is a hole, which takes no time and no disk."""
    names, end = {dtype: name for name, dtype in dtypes.items()}, 0
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with _opened(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
