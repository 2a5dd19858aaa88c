"""Tell a name that is made of words from a token, where the job's code may not spell either."""

import re

# Up to this length, anything may stand between two underscores, such as `i2h` or `3x3`.
_SHORT_PART = 10
_LONGEST_WORD = 15
# A longer part may have so many pieces that are no words, as `LayerNormFP32` has.
_MOST_ODD_PIECES, _LONGEST_ODD_PIECE = 2, 5
_PIECE = re.compile(r"[A-Z]?[^A-Z\d]+|[A-Z]+(?![^A-Z\d])|\d+")
_WORD = re.compile(rf"(?=.*[aeiouyAEIOU])\D[^A-Z\d]{{2,{_LONGEST_WORD - 1}}}")


def is_wordlike(name: str) -> bool:
    """Random text changes between cases and digits all the time, or has no break at all."""
    return all(len(part) <= _SHORT_PART or _has_words(part) for part in name.split("_"))


def _has_words(part: str) -> bool:
    if part.isupper() and part.isalpha():
        return len(part) <= _LONGEST_WORD
    odd = [piece for piece in _PIECE.findall(part) if not _WORD.fullmatch(piece)]
    return len(odd) <= _MOST_ODD_PIECES and all(len(piece) <= _LONGEST_ODD_PIECE for piece in odd)
