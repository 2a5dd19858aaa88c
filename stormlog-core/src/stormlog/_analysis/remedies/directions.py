"""Where no other rule knows the memory: which way to go, mostly with no figure."""

import re
from collections.abc import Iterator

from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.data import is_gathered, is_held_by, is_joined, joining
from stormlog._analysis.remedies.matrices import pairs_in_blocks
from stormlog._model.observations import Unused
from stormlog._model.origins.activities import SAVING
from stormlog._model.peak import PeakPart
from stormlog._model.recording import grouped
from stormlog._model.records import HOST
from stormlog._model.remedies import Change, Situation, keeping, total

_ARRAYS = ("temporaries", "other arrays")
_READS = re.compile(r"(?<![a-zA-Z])(?:(?:im)?read|load|decode|open|fromfile|genfromtxt)\w*\(")
_ON_DEMAND = {
    "PIL": "decode each image only when it is used",
    "pandas": "read only the columns that you need, or in chunks",
}


def one_line_in_slices(situation: Situation) -> Iterator[Change]:
    """Whether that line's work can be divided is not known, so the saving is not either."""

    def is_brief(part: PeakPart) -> bool:
        is_elsewhere = is_joined(part) or is_gathered(part) or part.activity not in (None, SAVING)
        is_plain = part.location and not (part.holder or part.module or is_elsewhere)
        return bool(is_plain) and part.role in (*_ARRAYS, "unexplained")

    lines = grouped(situation.parts(is_brief), lambda part: part.location)
    parts = max(lines.values(), key=total, default=[])
    if not reading.is_much(situation, parts) or any(pairs_in_blocks(situation)):
        return
    arrays = situation.parts(lambda p: p.location == parts[0].location and p.role in _ARRAYS)
    # Memory of unknown kind may as well be a cache, as SQLite's is.
    if arrays or parts[0].library or situation.has_died:
        library = parts[0].library
        where = f", inside {library.name}," if library else ""
        yield Change(
            name="smaller chunks",
            advice=f"Give this line its input in smaller chunks: it needs{where} far more than"
            " any variable keeps.",
            location=parts[0].location,
        )


def holding_less(situation: Situation) -> Iterator[Change]:
    """For the largest data that a variable keeps, unless a simpler remedy frees it."""
    unused = situation.events(Unused)

    def is_data(part: PeakPart) -> bool:
        is_named = part.holder and not part.holder.startswith("the ")
        is_known = is_gathered(part) or any(is_held_by(part, each) for each in unused)
        return bool(is_named) and part.role in ("other arrays", "objects") and not is_known

    held = grouped(situation.parts(is_data), lambda part: part.holder)
    parts = max(held.values(), key=total, default=[])
    how = reading.is_much(situation, parts) and _way_to_hold_less(situation, parts[0])
    if not how:
        return
    if joining(situation) or any(pairs_in_blocks(situation)):
        return
    are_images = reading.is_from(parts[0], "PIL")
    lines = {part.location for part in parts}
    yield Change(
        name="holding less",
        advice=f"If what is held by {parts[0].holder} is not all needed at once, {how}.",
        location=next(filter(None, (part.location for part in parts)), None),
        # Otherwise only the user knows how much of it the job needs at a time.
        replay=keeping(0, lambda part: part.location in lines) if are_images else None,
        changes="speed",
        is_drastic=True,
    )


def _way_to_hold_less(situation: Situation, largest: PeakPart) -> str | None:
    """What the job has made itself may be its state or a cache, and is left alone if it fits."""
    if largest.activity in reading.IN_A_MODEL:
        return "reduce each batch's results to what you need, or write them out"
    if situation.device != HOST:
        return "keep it on the host, and copy one batch at a time"
    if not _READS.search(f"{largest.operation}( {largest.location and largest.location.source}"):
        return "make it in chunks, as they are needed" if situation.has_died else None
    if largest.operation == "load" and reading.is_from(largest, "numpy"):
        return 'read it a batch at a time, as np.load(mmap_mode="r") lets you'
    return _ON_DEMAND.get(largest.library.name if largest.library else "", "read it in chunks")
