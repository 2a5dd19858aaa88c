"""One way of wording an out-of-memory error, and where the figures stand in it.

A terminal may break a line anywhere, so messages are matched with all white space taken out. The
spaces in the patterns are only for the reader. `<name>` stands for the size that is `name`.
"""

import re
from functools import cache

import attrs

# It is not tried again at each of its digits, which would take quadratic time.
NUMBER = r"(?<!\d)\d+(?:,\d{3})*(?:\.\d*)?(?:e\+\d\d)?"
_UNIT = r"(?:[Bb]ytes|[kKMGTPE]i?[Bb]|[KMGT]i?|B)"
SIZE = re.compile(rf"({NUMBER})({_UNIT})?")


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    sized = re.sub(r"(?<!\?P)<(\w+)>", lambda m: f"(?P<{m[1]}>{NUMBER}{_UNIT})", pattern)
    return re.compile(sized.replace(" ", ""))


@attrs.frozen
class Wording:
    """A message starts with `head`. Each of `details` may follow, before the next message does."""

    framework: str | None
    head: str
    details: tuple[str, ...] = ()
    device: str | None = None
    # The field of `Figures` that these words make true, such as "killed".
    flag: str | None = None
    # The unit of a number that has none.
    unit: str = "B"
    # A setting that must be on for the message to be worded so.
    setting: str | None = None
    # A report comes in several messages, far apart. This one "opens" or "joins" it.
    report: str | None = None
    # It also accompanies better messages, and counts only where there is none.
    vague: bool = False
    # Lack of memory is only the usual reason for it. See `Figures.symptom`.
    symptom: str | None = None
