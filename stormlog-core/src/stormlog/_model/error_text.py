"""An exception's text as it may be stored, since any part of it may be a secret of the job's."""

from collections import deque
from types import CodeType

from stormlog._base.errors import message_of
from stormlog._model.redaction.text import message, words_of
from stormlog._model.source import is_user_file

_LONGEST_MESSAGE = 4000
_MOST_FRAMES = 8


def harmless_message(error: BaseException) -> str:
    text, half = message_of(error), _LONGEST_MESSAGE // 2
    if len(text) > 2 * half:
        # An error relayed from a worker ends with its cause, and XLA's begin with it. A word that
        # is cut in two is left out, as its half could pass for harmless.
        text = f"{text[:half].rpartition(' ')[0]}\n...\n{text[-half:].partition(' ')[2]}"
    return message(text, _known_to(error))


def harmless_description(error: BaseException) -> str:
    return f"{type(error).__name__}: {harmless_message(error)}".removesuffix(": ")


def _known_to(error: BaseException) -> set[str]:
    """The names in the code that raised it, and a library's own wording."""
    codes: deque[CodeType] = deque(maxlen=_MOST_FRAMES)
    entry = error.__traceback__
    while entry is not None:
        codes.append(entry.tb_frame.f_code)
        entry = entry.tb_next
    known: set[str] = set()
    for code in codes:
        known.update(code.co_names, code.co_varnames, code.co_freevars, [code.co_name])
        # The user's own literals may be secrets.
        if not is_user_file(code.co_filename) and code is codes[-1]:
            known.update(*(words_of(text) for text in code.co_consts if type(text) is str))
    if type(error) is AttributeError:
        known.add(vars(type)["__name__"].__get__(type(error.obj)))
    return known
