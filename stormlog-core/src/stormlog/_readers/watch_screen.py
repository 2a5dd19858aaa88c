"""Replay the output of `watch`, which draws a screen once and then only what changes on it."""

import re
from collections.abc import Iterator
from typing import TextIO

# `watch` sets the lines that scroll as it starts, which a job's colours and progress bars do not.
_START = re.compile(r"\x1b\[1;\d+r.{0,800}?(?:Every \d|NVIDIA-SMI)", re.DOTALL)
_TOKEN = re.compile(
    r"\x1b\[(?P<numbers>[\d;]{0,40})(?P<code>[@-~])|(?P<text>[^\x00-\x1f]+)|(?P<key>[\r\n\b\t]|\x1b[M78])"
    r"|\x1b\[[?>][\d;]*[@-~]|\x1b[()].|\x1b."
)
_MOST_ROWS = _MOST_COLUMNS = 1000


def is_screen(head: str) -> bool:
    return bool(_START.search(head[:2000]))


def screens(file: TextIO) -> Iterator[str]:
    """Each state of the screen. `file` must keep its line ends as they are."""
    screen, rest = _Screen(), ""
    while more := file.read(2**16):
        text = rest + more
        # The last code may be incomplete.
        cut = text.rfind("\x1b", -50) if len(more) == 2**16 else -1
        text, rest = (text, "") if cut < 0 else (text[:cut], text[cut:])
        for token in _TOKEN.finditer(text):
            screen.obey(token)
            # A screen is redrawn from the top down.
            if screen.row < screen.last_row:
                screen.last_row = -1
                yield screen.shown()
    if screen.last_row >= 0:
        yield screen.shown()


class _Screen:
    def __init__(self) -> None:
        self.row = self._column = 0
        # The last that was written since the screen was shown.
        self.last_row = -1
        self._saved = 0, 0
        self._lines = [""] * _MOST_ROWS
        self._top, self._bottom, self._last = 0, _MOST_ROWS - 1, " "

    def shown(self) -> str:
        return "\n".join(self._lines).rstrip() + "\n"

    def obey(self, token: re.Match[str]) -> None:
        if text := token["text"]:
            self._write(text)
        elif code := token["code"]:
            first, second, *_ = (int(n or 0) for n in f"{token['numbers']};".split(";"))
            self._code(code, min(first, _MOST_ROWS), min(second, _MOST_ROWS))
        elif (key := token["key"]) == "\n" and self.row == self._bottom:
            self._scroll(self._top, 1)
        elif key == "\x1bM" and self.row == self._top:
            self._scroll(self._top, -1)
        elif key == "\x1b7":
            self._saved = self.row, self._column
        elif key == "\x1b8":
            self.row, self._column = self._saved
        elif key:
            self.row += (key == "\n") - (key == "\x1bM")
            moves = {"\r": -self._column, "\b": -1, "\t": 8 - self._column % 8}
            self._column += moves.get(key, 0)
        self.row = min(max(self.row, 0), _MOST_ROWS - 1)
        self._column = min(max(self._column, 0), _MOST_COLUMNS)

    def _code(self, code: str, first: int, second: int) -> None:
        count = first or 1
        if code in "Hfd":
            self.row = count - 1
            self._column = self._column if code == "d" else second - 1
        elif code in "ABCDG":
            self.row += {"A": -count, "B": count}.get(code, 0)
            self._column += {"C": count, "D": -count, "G": count - 1 - self._column}.get(code, 0)
        elif code == "b":
            self._write(self._last * count)
        elif code in "XP@":
            self._replace(0 if code == "@" else count, "" if code == "P" else " " * count)
        elif code == "K" and first == 1:
            self._lines[self.row] = (
                " " * (self._column + 1) + self._lines[self.row][self._column + 1 :]
            )
        elif code in "KJ":
            self._replace(_MOST_COLUMNS, "")
            below = _MOST_ROWS if code == "K" else 0 if first else self.row + 1
            self._lines[below:] = [""] * (_MOST_ROWS - below)
        elif code in "STLM":
            self._scroll(self._top if code in "ST" else self.row, count if code in "SM" else -count)
        elif code == "r":
            self._top, self._bottom = count - 1, (second or _MOST_ROWS) - 1
            self.row = self._column = 0

    def _write(self, text: str) -> None:
        self._replace(len(text), text)
        self._column, self._last, self.last_row = self._column + len(text), text[-1], self.row

    def _replace(self, count: int, text: str) -> None:
        line, column = self._lines[self.row].ljust(self._column), self._column
        self._lines[self.row] = (line[:column] + text + line[column + count :])[:_MOST_COLUMNS]

    def _scroll(self, top: int, count: int) -> None:
        """Up by `count` lines, from `top` to the last line that scrolls."""
        region = self._lines[top : self._bottom + 1]
        blank = [""] * min(abs(count), len(region))
        moved = region[count:] + blank if count > 0 else blank + region[:count]
        self._lines[top : self._bottom + 1] = moved
