"""Hold the rise of the peak to a limit. What is not known to be within it does not pass."""

import re
from fractions import Fraction
from typing import Literal

import attrs

from stormlog._analysis.diff.caveats import obstacles
from stormlog._analysis.diff.run import Run
from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._base.text import size

_LIMIT = re.compile(r"\+?(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(%|[a-z]*)", re.ASCII | re.I)


@attrs.frozen(kw_only=True)
class Limit:
    text: str
    share: Fraction = Fraction(0)
    bytes: int = 0


@attrs.frozen(kw_only=True)
class Gate:
    result: Literal["passed", "failed", "undecided"]
    reason: str
    max_increase: str
    # The rise that the limit allows.
    allowed_bytes: int | None


def parse_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text := text.strip())
    if match and match[2] == "%":
        return Limit(text=text, share=Fraction(match[1]) / 100)
    if match and not Fraction(match[1]):
        return Limit(text=text)
    # A bare 10 was hardly meant as ten bytes.
    if match and match[2]:
        return Limit(text=text, bytes=parse_size(text.removeprefix("+")))
    raise StormlogError(
        f"{text!r} is not a limit for --max-increase. Give a share or a size: 10% or 500MiB."
    )


def judge(limit: Limit, rise: int | None, before: Run, after: Run) -> Gate:
    was = before.report.peak_bytes
    allowed = None if was is None else int(was * limit.share) + limit.bytes
    gate = Gate(result="failed", reason="", max_increase=limit.text, allowed_bytes=allowed)
    # Where the kernel's count is hidden, as in many containers, running out looks like a kill.
    if after.report.status in ("oom", "killed"):
        return attrs.evolve(gate, reason=f"AFTER {after.shortfall}.")
    stated = f"the limit of {limit.text}" + (f" ({size(allowed)})" if limit.share else "")
    # A run that was cut short can be past the limit all the same.
    if rise is not None and allowed is not None and rise > allowed:
        return attrs.evolve(gate, reason=f"The peak rose by {size(rise)}, past {stated}.")
    if obstacle := next(obstacles(before, after), None):
        return attrs.evolve(gate, result="undecided", reason=obstacle)
    return attrs.evolve(gate, result="passed", reason=f"The peak is within {stated}.")
