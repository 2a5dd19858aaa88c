"""Let DTensors and FSDP2 run on fake tensors, and on the stand-in for a GPU."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from stormlog.plugin import patched_for_thread
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.ledger import Ledger

_FSDP2 = "torch.distributed.fsdp._fully_shard."
_GPUS_A_HOST = 8

# The arguments of `wrapped`.
Wrapper = tuple[Any, str, Callable[..., Any]]


@contextlib.contextmanager
def pretended(ledger: Ledger, has_gpu: Callable[[], bool]) -> Iterator[None]:
    # They take a second to import, which only a distributed job should pay.
    import torch.distributed.fsdp
    from torch.distributed import device_mesh
    from torch.distributed.tensor import _dispatch, _sharding_prop, debug

    def resize(original: Any, storage: Any, size: int) -> Any:
        # FSDP2 frees and gathers a parameter so, which is no operation on a tensor.
        original(storage, size)
        ledger.resize(storage)
        return storage

    def unseen(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return original(*args, **kwargs)

    def default_mesh(original: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return original("cuda" if has_gpu() else device_type, *args, **kwargs)

    def device_of(original: Any, mesh: Any) -> Any:
        return torch.device(mesh.device_type) if ":" in mesh.device_type else original(mesh)

    def buffering(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if result and (block := ledger.block_of(result.all_gather_output)):
            block.category, block.operation = "temporaries", "all_gather"
        return result

    wrappers: list[Wrapper] = [
        (torch.UntypedStorage, "resize_", resize),
        # It finds a result's shape by running the operation on the whole tensors.
        (_sharding_prop.ShardingPropagator, "_propagate_tensor_meta_non_cached", unseen),
        # The ranks' random streams are kept apart by the state of a real GPU's generator.
        (_dispatch, "is_rng_supported_mesh", lambda *_: False),
        # It weighs the ways to move a shard by this.
        (device_mesh._mesh_resources, "num_devices_per_host", lambda *_: _GPUS_A_HOST),
        (sys.modules.get(f"{_FSDP2}_fsdp_init"), "init_device_mesh", default_mesh),
        (sys.modules.get(f"{_FSDP2}_fully_shard"), "_get_device_from_mesh", device_of),
        (sys.modules.get(f"{_FSDP2}_fsdp_param_group"), "foreach_all_gather", buffering),
    ]
    with contextlib.ExitStack() as stack:
        # What it remembers would hand our meshes to a later real job.
        stack.callback(getattr(debug, "_clear_sharding_prop_cache", lambda: None))
        for owner, name, wrapper in wrappers:
            if hasattr(owner, name):
                stack.enter_context(wrapped(owner, name, wrapper))
        yield


def start_mesh(original: Any, self: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
    """DTensors put what they make on the mesh's type of device, so that is the stand-in."""
    if device_type == "cuda":
        device_type = str(gpu.stand_in(torch.cuda.current_device()))
    original(self, device_type, *args, **kwargs)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a function for this thread. `wrapper` is given the original, then the arguments."""
    original = getattr(owner, name)
    return patched_for_thread(
        owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)
    )
