"""Give a script a plausible value wherever it reads one that is unknown.

An unknown tensor is taken to hold one number throughout. For floats that is always the same. For
masks and counts it follows from the operations, so that `isfinite(x).all()` holds, `isnan(x).any()`
does not, and `loss < best` agrees with `loss.item()`.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

from stormlog.plugin import Location, user_location
from stormlog.torch._estimate.ledger import is_dense
from stormlog.torch._estimate.values import Values, listed, tensors_in, written_by

aten = torch.ops.aten

# It can be a loss, a probability or a norm.
_FLOAT = 0.75
# Token ids and labels often decide a model's sizes.
_MOST_INDEX_BYTES = 2**27
_MOST_FILLED_BYTES = 2**26
_CONSTANTS = {
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "isin"), 0),
}
_GIVEN = ("full", "full_like", "new_full", "fill")
_DRAWN = ("randint", "randint_like")
# Their results hold numbers of their first input.
_KEEPING = {
    *("all", "amax", "amin", "any", "clone", "constant_pad_nd", "flip", "gather", "index"),
    *("index_select", "is_all_true", "is_any_true", "max", "min", "repeat", "roll", "stack"),
    *("to_copy", "tril", "triu"),
}


class AssumedValues(Values):
    def __init__(self) -> None:
        super().__init__()
        self._fills: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._masked_at: set[Location | None] = set()

    def notes(self) -> Iterator[str]:
        if lines := listed(self.read_at):
            yield (
                f"A tensor's value was needed at {lines}. It is unknown, so a plausible one was"
                f" assumed, such as {_FLOAT} for a loss."
            )
        if lines := listed(self._masked_at):
            yield f"The mask at {lines} is unknown, so it was assumed to select everything."

    def is_small(self, fake: Any) -> bool:
        if fake.dtype in (torch.int32, torch.int64) and is_dense(fake):
            return bool(fake.untyped_storage().nbytes() <= _MOST_INDEX_BYTES)
        return super().is_small(fake)

    def is_repeatable(self, func: Any, output: Any) -> bool:
        return True

    def follow(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, fresh: Sequence[Any]
    ) -> None:
        # So the gradient scaler's flag stays at zero, which says that nothing overflowed.
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return
        changed = [t for t in (*fresh, *written_by(func, args, kwargs)) if _is_whole_numbers(t)]
        # Before an input that is written to is forgotten.
        fill = self._fill_after(func, args, kwargs, changed[0]) if changed else None
        super().follow(func, args, kwargs, result, fresh)
        if fill is not None:
            storage = changed[0].untyped_storage()
            # A negative number marks what is yet to be filled in, as in a beam search.
            if changed[0].nbytes == storage.nbytes() or self._fills.get(storage, 0) < 0:
                self._fills[storage] = fill

    def guess_result(self, func: Any, result: Any) -> Any:
        return None

    def _fill_after(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        name, inputs = func.overloadpacket.__name__.strip("_"), tensors_in(args)
        numbers = [each for each in args if isinstance(each, int | float)]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _GIVEN + _DRAWN and numbers:
            return numbers[-1] - (name in _DRAWN)
        if not inputs or not all(is_dense(each) and each.numel() for each in inputs):
            return None
        if name in ("eq", "ne") and numbers and inputs[0].untyped_storage() not in self._fills:
            # No token is the one for padding or for stopping.
            return name == "ne"
        if name in ("gt", "lt") and len(inputs) == 2 and all(map(self._is_unknown_float, inputs)):
            # A score improves on the best so far, so no search or training ends early.
            return True
        if name == "cat":
            fills = [self._fill(each) for each in inputs]
            return next((fill for fill in fills if fill >= 0), fills[0])
        if name in _KEEPING or name == "copy":
            return self._fill(inputs[-1 if name == "copy" else 0])
        if name in ("sum", "count_nonzero"):
            return self._fill(inputs[0]) * (inputs[0].numel() // output.numel())
        if torch.Tag.pointwise in func.tags:
            with no_dispatch(), contextlib.suppress(RuntimeError):
                ones = pytree.tree_map_only(torch.Tensor, self._one, (args, kwargs))
                return func(*ones[0], **ones[1]).item()
        return None

    def _is_unknown_float(self, fake: Any) -> bool:
        return fake.is_floating_point() and self.real(fake) is None

    def _fill(self, fake: Any) -> Any:
        with no_dispatch():
            if (real := self.real(fake)) is not None and real.numel():
                return real[(0,) * real.dim()].item()
        if not _is_whole_numbers(fake):
            return _FLOAT
        return self._fills.get(fake.untyped_storage(), 0)

    def _one(self, fake: Any) -> Any:
        return torch.tensor(self._fill(fake), device="cpu").to(fake.dtype)

    def needed(self, fake: Any) -> Any:
        """The real tensor, or a stand-in that takes no memory."""
        if (real := self.real(fake)) is not None:
            return real
        self.read_at.add(user_location())
        with no_dispatch(), torch._C.DisableTorchFunction():
            return self._one(fake).expand(fake.shape)

    def read(self, fake: Any) -> Any:
        with no_dispatch():
            return self.needed(fake).tolist()

    def guess(self, fake: Any) -> bool:
        with no_dispatch():
            return bool(self.needed(fake))

    def array(self, fake: Any) -> Any:
        with no_dispatch():
            array = self.needed(fake).numpy()
        if self.real(fake) is not None:
            return array
        import numpy

        if array.nbytes <= _MOST_FILLED_BYTES:
            return array.copy()
        # Zeros take no memory until they are written to.
        with contextlib.suppress(MemoryError):
            return numpy.zeros(array.shape, array.dtype)
        return array

    def address(self, fake: Any) -> int:
        """Libraries compare addresses to find tied weights."""
        return int(address_of(fake.untyped_storage()) + fake.storage_offset() * fake.itemsize)

    def without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.nonzero.default:
            self._masked_at.add(user_location())
            return args[0].new_empty((args[0].numel(), args[0].dim()), dtype=torch.long)
        if func is aten.allclose.default:
            # As healthy data would pass a check.
            self.read_at.add(user_location())
            return True
        if func is aten.masked_select.default:
            tensor, mask = torch.broadcast_tensors(*args)
            return tensor[mask]
        if func is aten.index.Tensor and any(map(_is_mask, args[1])):
            columns = (each.nonzero().unbind(1) if _is_mask(each) else [each] for each in args[1])
            return func(args[0], [column for some in columns for column in some])
        with no_dispatch():
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.needed, (args, kwargs))
            return func(*args, **kwargs)


def address_of(storage: Any) -> int:
    """No memory lies there, so native code that reads it is stopped, and harms nothing."""
    return 2**62 + (id(storage) << 12)


def _is_whole_numbers(tensor: Any) -> bool:
    return is_dense(tensor) and not (tensor.is_floating_point() or tensor.is_complex())


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
