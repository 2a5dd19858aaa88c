"""Read a size as people write it."""

import re
from decimal import Decimal

from stormlog._base.errors import StormlogError

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(ib|i|b)?|b|bytes?)?", re.ASCII)


def parse_size(text: str) -> int:
    """GB is 10^9 bytes. GiB is 2^30, and so is G, as for Slurm and Docker."""
    match = _SIZE.fullmatch(text.strip().lower())
    count = 0
    if match:
        number, prefix, suffix = match.groups()
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        count = int(Decimal(number) * (1000 if suffix == "b" else 1024) ** power)
    if count < 1:
        raise StormlogError(
            f"{text!r} is not a size. Give a positive number and a unit, such as 24GiB or '500 MB'."
        )
    return count
