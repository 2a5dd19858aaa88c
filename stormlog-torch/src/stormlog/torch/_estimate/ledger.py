"""When each storage was made and freed, and which were alive at each device's peak."""

import itertools
import weakref
from collections import defaultdict
from typing import Any, ClassVar, Literal

import attrs
import torch

from stormlog.torch._estimate.allocator_settings import settings_now

_CUDA_BLOCK_BYTES = 512

Category = Literal["parameters", "gradients", "optimizer state", "activations", "temporaries"]
# Files, lines and functions, innermost first. Few are ever at the peak, so they are read late.
Frames = tuple[tuple[str, int, str], ...]


@attrs.define(kw_only=True, eq=False)
class Block:
    """One allocation. What it is for may become known only after the peak has passed."""

    size_bytes: int
    operation: str
    category: Category
    module: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    frames: Frames = ()
    # How many steps the optimizer had taken.
    steps: int = 0
    has_graph: bool = attrs.field(factory=torch.is_grad_enabled)
    # The allocator keeps each stream's memory apart.
    stream: object = attrs.field(factory=lambda: torch.cpu.current_stream())
    # Positions in its device's sequence of allocations and frees.
    born: int = 0
    died: int | None = None

    def is_alive(self, position: int) -> bool:
        return self.born <= position and (self.died is None or position < self.died)


class Account:
    """Every block that one device was given, in order of birth."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.peak_bytes = 0
        # The position of the allocation that first reached the peak.
        self.peak_position = -1
        # What only a GPU's allocator sees: cuBLAS's workspaces, and each `empty_cache`.
        self.settings = settings_now()
        self.cublas: dict[object, Block] = {}
        self.emptied: list[int] = []
        self._used_bytes = 0
        self._peak_before = self.peak_bytes, self.peak_position
        self._positions = itertools.count()
        # Each step repeats the stacks of the one before, and one copy of each is enough.
        self._stacks: dict[Frames, Frames] = {}

    def allocate(self, block: Block) -> None:
        block.frames = self._stacks.setdefault(block.frames, block.frames)
        self.blocks.append(block)
        block.born = next(self._positions)
        self._used_bytes += block.size_bytes
        self._peak_before = self.peak_bytes, self.peak_position
        if self._used_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_position = self._used_bytes, block.born

    def free(self, block: Block) -> None:
        block.died = next(self._positions)
        self._used_bytes -= block.size_bytes

    def retract(self) -> None:
        """Undo the latest allocation."""
        self._used_bytes -= self.blocks.pop().size_bytes
        self.peak_bytes, self.peak_position = self._peak_before

    def use_cublas(self, steps: int) -> None:
        """It keeps a workspace for each stream."""
        if (stream := torch.cpu.current_stream()) not in self.cublas:
            self.cublas[stream] = Block(
                size_bytes=self.settings.cublas_bytes,
                operation="cuBLAS",
                category="temporaries",
                steps=steps,
                born=next(self._positions),
            )

    def empty_cache(self) -> None:
        self.emptied.append(next(self._positions))

    def at_peak(self) -> list[Block]:
        return [block for block in self.blocks if block.is_alive(self.peak_position)]


class Ledger:
    """Follows storages by weak reference, so that each dies when it would in a real run."""

    # That of the running job, since estimates take turns.
    latest: ClassVar["weakref.ref[Ledger]"]

    def __init__(self) -> None:
        Ledger.latest = weakref.ref(self)
        # In a distributed job: the rank, how many there are, and what could not be counted.
        self.rank: tuple[int, int] | None = None
        self.left_out: set[str] = set()
        self.accounts: defaultdict[Any, Account] = defaultdict(Account)
        self._entries: dict[int, tuple[Block, Account, weakref.ref[Any]]] = {}
        self._overwritten: tuple[Block | None, int] = None, 0

    def block_of(self, tensor: Any) -> Block | None:
        # A DTensor stands for its shard.
        tensor = getattr(tensor, "_local_tensor", tensor)
        entry = self._entries.get(id(tensor.untyped_storage())) if is_dense(tensor) else None
        return entry[0] if entry else None

    def open(self, tensor: Any, block: Block) -> None:
        """Count `block` for as long as the tensor's storage lives, in place of any earlier one."""
        self._open(tensor.untyped_storage(), block, self.accounts[tensor.device])

    def resize(self, storage: Any) -> None:
        """Follow a storage that was resized without a tensor. It keeps its purpose."""
        if entry := self._entries.get(id(storage)):
            old, account, _ = entry
            is_gpu = any(
                key.index is not None for key, it in self.accounts.items() if it is account
            )
            size = in_cuda_blocks(storage.nbytes()) if is_gpu else storage.nbytes()
            stream = torch.cpu.current_stream()
            self._open(storage, attrs.evolve(old, size_bytes=size, stream=stream), account)

    def _open(self, storage: Any, block: Block, account: Account) -> None:
        key = id(storage)
        # A storage that is resized is copied.
        account.allocate(block)
        self._close(key)
        self._entries[key] = (block, account, weakref.ref(storage, lambda _: self._close(key)))

    def overwrite(self, operand: Any, result: Any) -> None:
        """If `operand` dies before the next allocation, `result` was computed in its place."""
        old, new = self.block_of(operand), self.block_of(result)
        if old and new and old.size_bytes == new.size_bytes and operand.shape == result.shape:
            self._overwritten = old, id(result.untyped_storage())

    def empty_cache(self) -> None:
        for account in self.accounts.values():
            account.empty_cache()

    def _close(self, key: int) -> None:
        if not (entry := self._entries.pop(key, None)):
            return
        (block, account, _), (old, heir_key) = entry, self._overwritten
        heir = self._entries.get(heir_key) if block is old else None
        if heir and heir[0] is account.blocks[-1]:
            account.retract()
            self._entries[heir_key] = (block, *heir[1:])
            self._overwritten = None, 0
        else:
            account.free(block)


def is_dense(tensor: Any) -> bool:
    return bool(torch._C._has_storage(tensor)) and not is_wrapper(type(tensor))


def is_wrapper(kind: type) -> bool:
    """Whether such a tensor, like a DTensor, only hands its operations to others within it."""
    return hasattr(kind, "__tensor_flatten__")


def in_cuda_blocks(size: int) -> int:
    return size + -size % _CUDA_BLOCK_BYTES
