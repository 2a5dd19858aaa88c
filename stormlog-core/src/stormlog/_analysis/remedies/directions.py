"""Where no other rule knows the memory: which way to go, mostly with no figure."""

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

_ON_DEMAND = {
    "PIL": "Decode each image when its batch is made, as with_transform or __getitem__ can",
    "pandas": "Read only the columns that you need, or in chunks",
}


def one_line_in_slices(situation: Situation) -> Iterator[Change]:
    """Whether that line's work can be divided is not known, so the saving is not either."""

    def is_brief(part: PeakPart) -> bool:
        is_elsewhere = is_joined(part) or is_gathered(part) or part.activity not in (None, SAVING)
        is_plain = part.location and not (part.holder or part.module or is_elsewhere)
        return bool(is_plain) and part.role in ("temporaries", "unexplained", "other arrays")

    lines = grouped(situation.parts(is_brief), lambda part: part.location)
    parts = max(lines.values(), key=total, default=[])
    if reading.is_much(situation, parts) and not any(pairs_in_blocks(situation)):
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
    if not reading.is_much(situation, parts):
        return
    if joining(situation) or any(pairs_in_blocks(situation)):
        return
    library = parts[0].library.name if parts[0].library else ""
    how = _ON_DEMAND.get(library, "Make or read it in chunks, as they are needed")
    if parts[0].operation == "load" and library in ("", "numpy"):
        how = 'Read it a batch at a time, as np.load(mmap_mode="r") lets you'
    if parts[0].activity in reading.IN_A_MODEL:
        how = "Reduce each batch's results to what you need, or write them out"
    elif situation.device != HOST:
        how = "Keep it on the host, and copy one batch at a time"
    lines = {part.location for part in parts}
    yield Change(
        name="holding less",
        advice=f"{parts[0].holder} holds all of its data at once. {how}.",
        location=next(filter(None, (part.location for part in parts)), None),
        # Otherwise only the user knows how much of it the job needs at a time.
        replay=keeping(0, lambda part: part.location in lines) if library == "PIL" else None,
        changes="speed",
        is_drastic=True,
    )
