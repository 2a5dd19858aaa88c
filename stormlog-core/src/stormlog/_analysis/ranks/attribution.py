"""How sure it is that a jump outside the allocator is a communication library's."""

import re

from stormlog._base.text import MIB

LEAST_JUMP_BYTES, LEAST_SYNCHRONY = 128 * MIB, 0.5
COLLECTIVE_NAME = re.compile(
    r"[nr]ccl|collective|all[-_ .]?(?:reduce|gather|to[-_ ]?all)|reduce[-_ .]?scatter|broadcast"
    r"|barrier|\bp(?:sum|mean|permute)\b",
    re.IGNORECASE,
)


def synchrony_of(jumped: int, ranks: int) -> float:
    """Of the ranks beside one that jumped, the share that jumped too."""
    return min((jumped - 1) / max(ranks - 1, 1), 1.0)


def confidence(*, near_a_call: bool, synchrony: float | None) -> float:
    """A score from 0 to 1. `synchrony` is the share of the other ranks that jumped, if enough did.

    Either sign alone makes a suspect, and only both together are convincing.
    """
    signs = (0.3 if near_a_call else 0.0), (0.0 if synchrony is None else 0.15 + 0.15 * synchrony)
    return round(0.25 + sum(signs) + (0.15 if all(signs) else 0.0), 3)


def grade(score: float) -> str:
    return "confident" if score >= 0.8 else "likely" if score >= 0.6 else "suspect"
