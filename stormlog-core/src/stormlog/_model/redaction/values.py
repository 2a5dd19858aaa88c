"""Judge one value: a number, an option's value or a key.

A frozen copy of the job calls these, so they import nothing, take no lock and read no file.
"""

import re
import sys
from contextlib import suppress

from stormlog._model.redaction.words import is_term
from stormlog._process.originals import os

HIDDEN = "<hidden>"

_LONGEST_NAME = 40
# A port or a vocabulary's size has five. A code or an account's number has more.
_MOST_DIGITS = 5
_LONGEST_SIZE = 13
_UNIT = r"[kKMGTPE]i?[Bb]?|[bBmg]|[Bb]ytes|[mun]?s|min|[hdx%]"
_NUMBER = re.compile(rf"[-+]?(\d{{1,20}})(?:\.\d{{0,20}})?(?:[eE][-+]?\d{{1,3}})?(?:{_UNIT})?")
_FRACTION = re.compile(r"[-+]?\.\d{1,20}")
_JOINED = re.compile(r"[A-Za-z]*\d{0,3}(?:[_./][A-Za-z]*\d{0,3})*")
_LETTERS = re.compile(r"[A-Za-z]+")
# Words, each with a small number at most: `top5_accuracy`, `--no-fp16`. Random text is not so.
_WORD = r"(?:[A-Z]{1,12}|[a-z]{1,20}(?:[A-Z][a-z]{2,20})*|(?:[A-Z][a-z]{1,20})+)(?:\d{1,3}[a-z]?)?"
_NAME = re.compile(rf"_*{_WORD}(?:[-_./]+(?:{_WORD}|\d{{1,3}}))*_*")

_CREDENTIALS = "token|secret|password|passwd|passphrase|pass|credentials?|auth|apikey|key|dsn"
NAME_OF_SECRET = rf"(?:[\w.-]*(?:[-_.]|(?-i:[a-z](?=[A-Z]))))?(?:{_CREDENTIALS}|pw|pwd|pin|otp)"
_NAME_OF_SECRET = re.compile(NAME_OF_SECRET, re.IGNORECASE)
VARIABLE_OF_SECRET = re.compile(
    rf"(?:^|_)(?:{_CREDENTIALS}|authorization|cookie|webhook)(?:$|_)"
    r"|(?:token|secret|password|_pwd|_pat|_pin)$",
    re.IGNORECASE,
)


def is_number(text: str) -> bool:
    """A number as people choose them: one with few digits, or a round one."""
    if number := _NUMBER.fullmatch(text):
        is_size = len(number[1]) <= _LONGEST_SIZE and int(number[1]) % 1024 == 0
        return is_size or len(number[1].rstrip("0")) <= _MOST_DIGITS
    return bool(_FRACTION.fullmatch(text))


def is_value(text: str) -> bool:
    """A number, or the field's terms: `3e-4`, `bf16`, `layer1.0.conv1`, `train/loss`."""
    if is_number(text):
        return True
    if len(text) > _LONGEST_NAME or not _JOINED.fullmatch(text):
        return False
    words = _LETTERS.findall(text)
    return bool(words) and (len(text) == 1 or all(map(is_term, words)))


def is_name(text: str) -> bool:
    """Shaped like a name that a programmer chose. That alone does not make it harmless."""
    return len(text) <= 2 * _LONGEST_NAME and bool(_NAME.fullmatch(text))


def announces_secret(name: str) -> bool:
    """What follows `--pin` or `password=` is hidden, even if it would be harmless elsewhere."""
    return len(name) <= 2 * _LONGEST_NAME and bool(_NAME_OF_SECRET.fullmatch(name))


def is_harmless_key(key: object) -> bool:
    """Whether a holder's path may show it: the program's code spells it, or `is_value` holds."""
    if type(key) is int:
        return abs(key) < 10**_MOST_DIGITS or (key.bit_length() < 64 and is_number(str(key)))
    if type(key) is not str or len(key) > _LONGEST_NAME:
        return False
    return (is_name(key) and not is_given(key) and is_literal(key)) or is_value(key)


def is_literal(text: str) -> bool:
    """The compiler interns literals that are like identifiers. What is read or built is not."""
    # Asked with a copy, or the question itself would intern it.
    return sys.intern(text.encode().decode()) is text


def is_given(text: str) -> bool:
    """Whether it is a value of the environment or the command line."""
    return text in _given_at_start or text in _given_later


def given() -> set[str]:
    """All such values, after a new look, since a job may load a `.env` file at any time."""
    global _given_later
    _given_later = _look() - _given_at_start
    return _given_at_start | _given_later


def _look() -> set[str]:
    found: set[str] = set()
    # The job may change either meanwhile, or have put anything in its place.
    with suppress(Exception):
        found.update(map(str.strip, list(os.environ.values())))
    with suppress(Exception):
        values = [word for word in sys.argv[1:] if "=" in word or not word.startswith("-")]
        found.update(values, (word.partition("=")[2] for word in values))
    return found


# Kept, because a job may take a secret out of its environment and go on using it.
_given_at_start = _look()
_given_later: set[str] = set()
