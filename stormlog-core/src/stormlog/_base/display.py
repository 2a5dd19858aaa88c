"""Results that a notebook shows as people read them."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayed:
    __slots__ = ()

    # Gives the module with `as_html` and `as_text`. That lies in a higher layer than the results,
    # so `stormlog/__init__.py` supplies it.
    _renderer: ClassVar[Callable[[], Any]]

    def _repr_html_(self) -> Any:
        return Displayed._renderer().as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(Displayed._renderer().as_text(self))
