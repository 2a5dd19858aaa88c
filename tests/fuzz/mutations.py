"""Damage an input: as bytes, as words, or in a way that leaves its JSON or pickle valid."""

import json
import pickle
import re

from stormlog._readers.plain_pickle import NotPlainError, load_plain

_NUMBERS = (0, -1, 1, 0.5, 1e-300, 2**31, 2**63, -(2**63), 9e9, -9e9, 1e29, 1e59, 1e308, 10**400)
_OTHERS = (None, True, "", "x", "\ud800", "[/b]\x1b", [], {}, [[]], [None], {"": {}}, float("nan"))
_WORDS = [str(value).encode() for value in (*_NUMBERS, "NaN", "1e999", "9" * 5000, "", "²", "1,5")]
_LONGEST_RUN = 200_000


def mutated(data, random):
    for _ in range(random.choice((1, 1, 2, 4))):
        data = random.choice(_MUTATIONS)(data, random)
    return data


def _span(data, random, longest):
    start = random.randrange(len(data) + 1)
    return start, start + random.randint(1, longest)


def _cut(data, random):
    start, end = _span(data, random, random.choice((4, 200, len(data) + 1)))
    return data[:start] + data[end:]


def _garble(data, random):
    start, end = _span(data, random, 3)
    return data[:start] + random.randbytes(end - start) + data[end:]


def _repeat(data, random):
    """Long runs find what takes quadratic time."""
    start, end = _span(data, random, random.choice((1, 3, 40)))
    return (
        data[:start]
        + data[start:end] * (random.choice((99, _LONGEST_RUN)) // (end - start))
        + data[start:]
    )


def _move_line(data, random):
    lines = data.split(b"\n")
    lines.insert(random.randrange(len(lines)), random.choice(lines))
    del lines[random.randrange(len(lines))]
    return b"\n".join(lines)


def _change_number(data, random):
    numbers = list(re.finditer(rb"\d+(?:\.\d+)?", data))
    if not numbers:
        return data
    chosen = random.choice(numbers)
    word = random.choice((random.choice(_WORDS), random.choice(numbers)[0]))
    return data[: chosen.start()] + word + data[chosen.end() :]


def _change_value(data, random):
    try:
        if data.startswith(pickle.PROTO):
            return pickle.dumps(_changed(load_plain(data)[0], random))
        lines = data.split(b"\n")
        index = random.choice([n for n, line in enumerate(lines) if line[:1] in (b"{", b"[")])
        lines[index] = json.dumps(_changed(json.loads(lines[index]), random)).encode()
        return b"\n".join(lines)
    except (ValueError, IndexError, RecursionError, NotPlainError):
        return _change_number(data, random)


def _changed(item, random):
    if not (item and isinstance(item, dict | list)) or random.random() < 0.1:
        is_number = isinstance(item, int | float) and random.random() < 0.7
        return random.choice(_NUMBERS if is_number else (*_OTHERS, *_OTHERS, *_NUMBERS))
    key = random.choice(list(item) if isinstance(item, dict) else range(len(item)))
    item = item.copy()
    if random.random() < 0.1:
        del item[key]
    else:
        item[key] = _changed(item[key], random)
    return item


_MUTATIONS = (_cut, _garble, _repeat, _move_line, _change_number, *[_change_value] * 4)
