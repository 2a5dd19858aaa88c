"""Stand in for the values that fake tensors lack.

Masks, indices, schedules and seeds are small and steer much library code, so they are computed
for real, beside their fakes. A value that is only printed or summed gets a placeholder.
"""

import contextlib
import math
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

from stormlog.plugin import Location, is_user_file, user_location
from stormlog.torch._estimate.ledger import is_dense

aten = torch.ops.aten

_MOST_FLOAT_BYTES = 2**14
_MOST_INTEGER_BYTES = 2**21
# A library's loop may wait for a test that we always answer with no.
_MOST_GUESSES_A_LINE = 500
_ALL = (aten.all.default, aten._is_all_true.default)
_DISPATCHERS = (
    os.path.dirname(__file__),
    *(
        os.path.join(os.path.dirname(torch.__file__), name)
        for name in ("_compile.py", "_dynamo", "_ops.py", "_tensor.py", "overrides.py")
    ),
    os.path.join(os.path.dirname(torch.__file__), "utils", "_device.py"),
)


class NeedsValues(Exception):
    """The job cannot go on without the contents of a tensor."""


class Unsupported(Exception):
    """The job does what an estimate cannot follow. The message says what to do instead."""


class Placeholder(float):
    """What `.item()` gives. It can be printed and added up, but nothing may depend on it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsValues

    def _itself(self, *others: object) -> Any:
        return NotImplemented if any(isinstance(o, torch.Tensor) for o in others) else self

    def __bool__(self) -> bool:
        # A gradient scaler asks whether anything overflowed.
        return self._refuse() if _is_called_by_user() else False

    __int__ = __index__ = __floor__ = __ceil__ = __trunc__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _itself
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _itself
    __neg__ = __pos__ = __abs__ = __round__ = _itself
    __hash__ = float.__hash__


def needs_values(error: BaseException) -> bool:
    """PyTorch's argument parser swallows a placeholder's refusal, and names its type."""
    is_type_error = isinstance(error, TypeError | IndexError)
    return isinstance(error, NeedsValues) or (is_type_error and Placeholder.__name__ in str(error))


class Values:
    def __init__(self) -> None:
        self._contents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._results_of_all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._guesses: Counter[tuple[str, int]] = Counter()
        # The user's lines that were given a placeholder, and those under which we guessed.
        self.read_at: set[Location | None] = set()
        self.guessed_at: set[Location | None] = set()

    def notes(self) -> Iterator[str]:
        """What had to be assumed, a sentence each."""
        if lines := listed(self.read_at):
            yield f"A tensor's value was read at {lines}. It is unknown, so nan was given."
        if lines := listed(self.guessed_at):
            yield (
                f"A library tested a tensor's values under {lines}. The usual outcome was assumed."
            )

    def real(self, fake: Any) -> Any:
        """The real tensor that `fake` stands for, or None if it is unknown."""
        contents = self._contents.get(fake.untyped_storage()) if is_dense(fake) else None
        if contents is None or contents.nbytes() != fake.untyped_storage().nbytes():
            return None
        layout = fake.storage_offset(), fake.shape, fake.stride()
        with no_dispatch():
            return torch.empty(0, dtype=fake.dtype, device="cpu").set_(contents, *layout)

    def learn(self, fake: Any, real: Any) -> None:
        if self.is_small(fake) and not real.is_meta:
            storage = fake.untyped_storage()
            with no_dispatch():
                zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
                self._contents[storage] = zeros.untyped_storage()
                self.real(fake).copy_(real)

    def adopt(self, fake: Any, real: Any) -> None:
        """Copy the whole storage of a real tensor, which the job must not change."""
        if self.is_small(fake) and not real.is_meta:
            with no_dispatch():
                self._contents[fake.untyped_storage()] = real.untyped_storage().cpu().clone()

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation for real. None if an input is unknown."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[index] = self.real(leaf)
                if leaves[index] is None:
                    return None
        real_args, real_kwargs = pytree.tree_unflatten(leaves, structure)
        with no_dispatch():
            return [func(*real_args, **real_kwargs)]

    def follow(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, fresh: Sequence[Any]
    ) -> None:
        """Keep up with an operation that gave `result`, of which `fresh` are new allocations."""
        written = written_by(func, args, kwargs)
        changed = [*fresh, *written]
        if func in _ALL:
            self._results_of_all.add(result.untyped_storage())
        computed = None
        if changed and all(map(self.is_small, changed)) and self.is_repeatable(func, changed[0]):
            # There may be no kernel for the CPU, or an input that `empty` left as it was.
            with contextlib.suppress(RuntimeError, IndexError):
                computed = self.compute(func, args, kwargs)
        if computed is None:
            computed = self.guess_result(func, result)
        if computed is None:
            for tensor in filter(is_dense, written):
                self._contents.pop(tensor.untyped_storage(), None)
            return
        for fake, real in zip(*map(pytree.tree_leaves, (result, computed)), strict=False):
            if any(fake is new for new in fresh) and real is not None and real.shape == fake.shape:
                self.learn(fake, real)

    def read(self, fake: Any) -> Any:
        """What `.item()` or `.tolist()` gives."""
        if (real := self.real(fake)) is not None:
            with no_dispatch():
                return real.tolist()
        if fake.dtype == torch.bool and fake.dim() == 0:
            return self.guess(fake)
        self.read_at.add(user_location())
        made: Any = Placeholder(math.nan)
        for length in reversed(fake.shape):
            made = [made] * length
        return made

    def guess(self, fake: Any) -> bool:
        """Answer a library's check as healthy data would: nothing is wrong, and all is valid."""
        line = _caller()
        self._guesses[line] += 1
        if is_user_file(line[0]) or self._guesses[line] > _MOST_GUESSES_A_LINE:
            raise NeedsValues
        self.guessed_at.add(user_location())
        return fake.untyped_storage() in self._results_of_all

    def needed(self, fake: Any) -> Any:
        """The real tensor, for code that cannot do without it."""
        if (real := self.real(fake)) is None:
            raise NeedsValues
        return real

    def array(self, fake: Any) -> Any:
        with no_dispatch():
            return self.needed(fake).numpy()

    def address(self, fake: Any) -> int:
        # Native code would read from a null pointer.
        raise NeedsValues

    def without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that needs the values of an unknown input."""
        raise NeedsValues

    def guess_result(self, func: Any, result: Any) -> Any:
        """Text generation looks for a stop token with `isin`. With none, it runs to full length."""
        if func is not aten.isin.Tensor_Tensor or _is_called_by_user():
            return None
        self.guessed_at.add(user_location())
        with no_dispatch():
            return torch.zeros(result.shape, dtype=torch.bool, device="cpu")

    def is_small(self, fake: Any) -> bool:
        limit = _MOST_FLOAT_BYTES if fake.is_floating_point() else _MOST_INTEGER_BYTES
        return is_dense(fake) and fake.untyped_storage().nbytes() <= limit

    def is_repeatable(self, func: Any, output: Any) -> bool:
        """Random tensors stand for weights and data, except a library's seeds, orders and coins."""
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return True
        return (output.dim() == 0 or not output.is_floating_point()) and not _is_called_by_user()


def _is_called_by_user() -> bool:
    return is_user_file(_caller()[0])


def _caller() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_DISPATCHERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    given = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(given)


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def listed(lines: set[Location | None]) -> str:
    return ", ".join(map(str, sorted(filter(None, lines), key=lambda at: (at.file, at.line))))
