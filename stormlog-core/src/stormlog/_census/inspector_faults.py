"""Call inspectors so that one's error costs only its own answer."""

from collections.abc import Callable
from typing import Any, TypeVar

from stormlog._model.error_text import harmless_description
from stormlog._model.inspectors import Inspector
from stormlog._process.signal_handlers import is_from_signal_handler

T = TypeVar("T")


class Faults(dict[int, str]):
    """The first error of each inspector that raised one, by the inspector's id."""

    def ask(
        self, inspector: Inspector | None, kind: type[T], call: Callable[..., Any], *arguments: Any
    ) -> T | None:
        """What `call` returns, or None if it fails or that is not of this `kind`."""
        try:
            answer = call(*arguments)
            if answer is None or isinstance(answer, kind):
                return answer
            raise TypeError(f"it gave a {type(answer).__name__}, not {kind.__name__}")
        except (Exception, SystemExit) as error:
            if is_from_signal_handler(error):
                raise
            if id(inspector) not in self:
                self[id(inspector)] = harmless_description(error)
            return None
