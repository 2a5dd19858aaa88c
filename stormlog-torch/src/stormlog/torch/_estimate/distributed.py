"""Let one process stand for a rank of a distributed job."""

import contextlib
import datetime
import importlib
import os
import subprocess
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed as dist

from stormlog.torch._estimate import ddp, gpu, sharding
from stormlog.torch._estimate.ledger import Ledger
from stormlog.torch._estimate.sharding import Wrapper, wrapped
from stormlog.torch._estimate.values import Unsupported

_NOT_MODELLED = {
    "deepspeed.": "DeepSpeed",
    "fairscale.nn.data_parallel.": "FairScale",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
}
_NO_WORLD = (
    "the job does not say how many ranks it has. Give `stormlog estimate` the option --ranks N,"
    " or set WORLD_SIZE and RANK."
)


class _Rank:
    """The wrappers of PyTorch's functions. Each is given the original, then the arguments."""

    def __init__(self, stack: contextlib.ExitStack, ledger: Ledger) -> None:
        self._stack, self._ledger = stack, ledger
        self._is_ready = self._asked_for_nccl = False

    def get_ready(self, rank: int, size: int) -> None:
        self._ledger.rank = rank, size
        if not self._is_ready:
            self._is_ready = True
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
            self._stack.enter_context(ddp.pretended(self._ledger))
            self._stack.enter_context(sharding.pretended(self._ledger, self._has_gpu))

    def _has_gpu(self) -> bool:
        is_used = any(map(gpu.is_gpu, self._ledger.accounts))
        return self._asked_for_nccl or is_used or bool(torch.cuda.is_available())

    def new_group(
        self, original: Any, size: int, rank: int, ranks: Any, backend: str, *args: Any, **kw: Any
    ) -> Any:
        if not dist.is_initialized():
            rank, size = _place(rank, size)
            self.get_ready(rank, size)
        self._asked_for_nccl |= "nccl" in backend
        kept = {key: value for key, value in kw.items() if key in ("timeout", "pg_tag")}
        return original(size, rank, ranks, dist.Backend("fake"), *args, **kept)

    def spawn(
        self, _original: Any, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> Any:
        self._ledger.rank = 0, nprocs
        fn(0, *args)
        return types.SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])


def _place(rank: int | None, size: int | None) -> tuple[int, int]:
    if size is None or size < 0:
        if "WORLD_SIZE" not in os.environ:
            raise Unsupported(_NO_WORLD)
        size = int(os.environ["WORLD_SIZE"])
    rank = int(os.environ.get("RANK", "0")) if rank is None or rank < 0 else rank
    if not 0 <= rank < size:
        raise Unsupported(f"a job of {size} ranks has no rank {rank}.")
    return rank, size


def _meet(_original: Any, _url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
    yield dist.HashStore(), *_place(rank, size)


def _without_device(original: Any, *args: Any, device_id: Any = None, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _gather_objects(_original: Any, object_list: Any, obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


def _gather_to_one(
    _original: Any, obj: Any, object_gather_list: Any = None, *_: Any, **__: Any
) -> None:
    _gather_objects(None, object_gather_list or [], obj)


def _scatter_objects(
    _original: Any,
    scatter_object_output_list: Any,
    scatter_object_input_list: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    scatter_object_output_list[0] = (scatter_object_input_list or [None])[0]


def _refuse_store(*_: object, **__: object) -> None:
    raise Unsupported("a TCPStore would wait for the other ranks. Let init_process_group make it.")


def _start_process(original: Any, process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    """Lightning starts the other ranks itself, and they would really train."""
    own = os.environ.get("LOCAL_RANK")
    if (kwargs.get("env") or {}).get("LOCAL_RANK", own) != own:
        args, rest, kwargs = [sys.executable, "-ISc", ""], (), {}
    original(process, args, *rest, **kwargs)


def _check_module(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    for prefix, name in _NOT_MODELLED.items():
        if any(kind.__module__.startswith(prefix) for kind in type(module).__mro__):
            raise Unsupported(
                f"{name} is not modelled, though DDP and fully_shard are. Measure the job with"
                " `stormlog run`."
            )
    original(module, *args, **kwargs)


@contextlib.contextmanager
def _groups_undone() -> Iterator[None]:
    world = dist.distributed_c10d._world
    groups, count, hook = set(world.pg_map), world.group_count, sys.excepthook
    try:
        yield
    finally:
        if dist.is_initialized() and not groups:
            dist.destroy_process_group()
        for group in set(world.pg_map) - groups:
            dist.destroy_process_group(group)
        # Ranks name their groups by this count, and starting a group wraps the hook.
        world.group_count, sys.excepthook = count, hook


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    if not (dist.is_available() and (ledger := Ledger.latest())):
        yield
        return
    c10d, spawning = dist.distributed_c10d, sys.modules["torch.multiprocessing.spawn"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_groups_undone())
        rank = _Rank(stack, ledger)
        wrappers: list[Wrapper] = [
            # The job may have imported the public functions already, but they call these.
            (c10d, "rendezvous", _meet),
            (c10d, "_new_process_group_helper", rank.new_group),
            (c10d, "_get_default_timeout", lambda *_: datetime.timedelta(minutes=30)),
            (spawning, "start_processes", rank.spawn),
            (torch.multiprocessing, "start_processes", rank.spawn),
            (dist, "init_process_group", _without_device),
            (dist.TCPStore, "__init__", _refuse_store),
            (dist, "is_nccl_available", lambda real: real() or torch.cuda.is_available()),
            (dist, "all_gather_object", _gather_objects),
            (dist, "gather_object", _gather_to_one),
            (dist, "scatter_object_list", _scatter_objects),
            (dist, "broadcast_object_list", lambda *_, **__: None),
            (dist.DeviceMesh, "__init__", sharding.start_mesh),
            (subprocess.Popen, "__init__", _start_process),
            (torch.nn.Module, "__init__", _check_module),
        ]
        if dist.is_initialized():
            # The estimate is made within a real rank, whose group must outlive it.
            rank.get_ready(dist.get_rank(), dist.get_world_size())
            wrappers.append((dist, "destroy_process_group", lambda *_, **__: None))
        for wrapper in wrappers:
            stack.enter_context(wrapped(*wrapper))
        yield
