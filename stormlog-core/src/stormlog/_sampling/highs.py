"""Tell a new high from the steady rise of a leak that has been explained."""

# No leak is quite steady.
_FASTER = 2


def lifted(high: float, level: float, explained_bytes: float) -> float:
    """The high to compare with, once a leak has added about `explained_bytes` to the level."""
    return high + min(max(level - high, 0), _FASTER * explained_bytes)
