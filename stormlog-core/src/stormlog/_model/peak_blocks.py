"""A peak as people read it: its largest lines, with what is known of each."""

import re
from collections.abc import Hashable, Iterator, Sequence

import attrs

from stormlog._base.blocks import GAP, Block, Cell, amount, line, listing
from stormlog._base.text import MIB, counted, shortened, size
from stormlog._model.origins.activities import UNRECORDED
from stormlog._model.origins.stacks import ARRAY_LIBRARIES
from stormlog._model.peak import NEARLY_ALL, WHOLES, Peak, PeakPart, Remedy, merged
from stormlog._model.recording import grouped
from stormlog._model.records import HOST, Location

# Of the peak. What is smaller gets no row.
_SMALL = 0.01
# On the host, lines that made less than either are the small change of any program.
_NOTABLE_BYTES, _NOTABLE_SHARE = 16 * MIB, 0.05
_LONGEST_SOURCE = 100
_CALL = re.compile(r"(\w+)\(")
_SIDE_EFFECTS = {"results": "It changes the results.", "speed": "It may be slower."}
_BLANK = Cell("", "figure"), Cell("")


def peak_blocks(
    peak: Peak, title: str, *, rows: int = 10, pieces: int = 3, remedies: int = 5, indent: int = 0
) -> Iterator[Block]:
    """At most `rows` lines of code, and below each at most `pieces` of what it is made of."""
    yield line(title, "title", indent)
    indent += 2
    groups = sorted(grouped(peak.parts, _row_of).values(), key=lambda parts: -_total(parts))
    # The baseline is no line of code, so it takes the place of none.
    rows += any(parts[0].role == "baseline" for parts in groups[:rows])
    shown = [parts for parts in groups[:rows] if _total(parts) >= _SMALL * peak.bytes]
    # One part takes no more room than "the rest".
    shown = groups if len(groups) == len(shown) + 1 <= rows else shown
    cells = [row for parts in shown for row in _rows(parts, peak.bytes, pieces)]
    if rest := groups[len(shown) :]:
        smaller = Cell(counted(len(rest), "smaller part"), "dim")
        cells.append((amount(sum(map(_total, rest)), peak.bytes), Cell("the rest"), smaller))
    yield listing(cells, indent)
    if any(map(is_sampled, shown)):
        yield line("~ inferred from samples", "dim", indent + 1)
    yield listing(((Cell(f"{label:>11}", "dim"), cell) for label, cell in _moment(peak)), indent)
    yield from _remedy_blocks(peak, remedies, indent - 2)


def is_known(part: PeakPart) -> bool:
    """Whether more is known of it than its size."""
    return bool(part.role != "unexplained" or part.location or part.holder or part.library)


def is_explained(peak: Peak) -> bool:
    return any(map(is_known, peak.parts))


def is_notable(peak: Peak) -> bool:
    """Whether it tells more than its size."""
    known = sum(part.bytes for part in peak.parts if part.role != "baseline" and is_known(part))
    least = max(_NOTABLE_BYTES, _NOTABLE_SHARE * peak.bytes) if peak.device == HOST else 1
    return known >= least


def role_name(part: PeakPart) -> str:
    return "unknown kind" if part.role == "unexplained" and is_known(part) else part.role


def shape_of(part: PeakPart) -> str:
    return "" if part.shape is None else f"[{', '.join(map(str, part.shape))}]"


def described(part: PeakPart) -> str:
    """What is known of it, apart from its size, its role and its line."""
    calls = _CALL.findall((part.location and part.location.source) or "")
    # That a tensor came by way of PyTorch goes without saying.
    via = part.library if part.library and part.library.name not in ARRAY_LIBRARIES else None
    is_news = part.role not in WHOLES and calls != [part.operation]
    words = (
        part.holder and f"held by {part.holder}",
        part.module and f"in {part.module}",
        part.operation and is_news and f"from {part.operation}",
        (part.dtype or "") + shape_of(part),
        via and f"via {via.name} {via.version or ''}".rstrip(),
    )
    return ", ".join(each for each in words if each)


def _row_of(part: PeakPart) -> Hashable:
    if part.role in WHOLES:
        return part.role
    return role_name(part), part.location or part.holder


def _total(parts: Sequence[PeakPart]) -> int:
    return sum(part.bytes for part in parts)


def is_sampled(parts: Sequence[PeakPart]) -> bool:
    return _total([part for part in parts if part.sampled]) > (1 - NEARLY_ALL) * _total(parts)


def code_cell(location: Location) -> Cell:
    if location.source:
        return Cell(f"{location}  {shortened(location.source, _LONGEST_SOURCE)}", "code")
    return Cell(
        f"{location} in {location.function}" if location.function else str(location), "code"
    )


def _rows(parts: Sequence[PeakPart], whole: int, pieces: int) -> Iterator[tuple[Cell, ...]]:
    first, *others = list(_about(parts, whole, pieces)) or [Cell("")]
    yield amount(_total(parts), whole, "~" * is_sampled(parts)), Cell(role_name(parts[0])), first
    yield from ((*_BLANK, cell) for cell in others)


def _about(parts: Sequence[PeakPart], whole: int, pieces: int) -> Iterator[Cell]:
    """`parts` are largest first."""
    largest = parts[0]
    if largest.role == "baseline":
        yield Cell("the interpreter and imported code", "dim")
        return
    if role_name(largest) == "unexplained" and not described(largest):
        is_older = largest.activity == UNRECORDED
        yield Cell(
            "there before the recording began" if is_older else "not traced to a line", "dim"
        )
        return
    is_one = largest.bytes >= NEARLY_ALL * _total(parts)
    is_one_line = is_one or len({part.location for part in parts}) == 1
    if is_one_line and largest.location:
        yield code_cell(largest.location)
    if is_one:
        yield from [Cell(words, "dim")] if (words := described(largest)) else ()
        return
    if not is_one_line and (holder := merged(parts).holder):
        yield Cell(f"held by {holder}", "dim")
    shown = [largest, *(part for part in parts[1:] if part.bytes >= _SMALL * whole)][:pieces]
    shown = [part for part in shown if described(part) or not is_one_line]
    # What all have in common is said once.
    is_shared = len({part.library and part.library.name for part in shown}) == 1
    for part in shown:
        words = described(
            attrs.evolve(part, library=None) if is_shared and part is not shown[0] else part
        )
        if part.location and not is_one_line:
            yield Cell(f"{size(part.bytes)} at {code_cell(part.location).text}", "dim")
        else:
            yield Cell(f"{size(part.bytes)} {words or 'of which no more is known'}", "dim")


def _moment(peak: Peak) -> Iterator[tuple[str, Cell]]:
    request = peak.request
    if request:
        miss = f", with {size(peak.short_by_bytes)} too little" if peak.short_by_bytes else ""
        purpose = f": {words}" if (words := described(request)) else ""
        yield "asked for", Cell(f"{size(request.bytes)} more{miss}{purpose}")
    if location := (request and request.location) or peak.location:
        yield "failed at" if request else "reached at", code_cell(location)
    if peak.why:
        yield "why then", Cell(peak.why)


def _remedy_blocks(peak: Peak, most: int, indent: int) -> Iterator[Block]:
    """A leak's finding has its fix."""
    told = [each for each in peak.remedies if each.name != Remedy.OF_A_LEAK]
    shown = [r for place, r in enumerate(told) if place < most or r.name in peak.enough_together]
    if not shown:
        return
    need, room = peak.needs_at_least_bytes, peak.room_bytes
    yield from (GAP, line("What would help" if need else "What would lower it", "title", indent))
    if need:
        had = f", and there was room for {size(room)}" if room and room < need else ""
        words = f"It may have died before its true peak. It needs at least {size(need)}{had}."
        yield line(words, "dim", indent + 2)
    yield listing(
        (row for each in shown for row in _remedy_rows(each, need or peak.bytes)), indent + 2
    )
    if peak.enough_together:
        *some, last = peak.enough_together
        words = f"None is enough alone. Together, {', '.join(some)} and {last} are."
        yield line(words, indent=indent + 2)
    elif {each.is_enough for each in told} - {None} == {False}:
        yield line("No saving here is enough, nor are any three together.", indent=indent + 2)


def _remedy_rows(remedy: Remedy, whole: int) -> Iterator[tuple[Cell, ...]]:
    saving = Cell(f"{'unknown':>11}", "figure", 0)
    if remedy.saves_bytes is not None:
        saving = amount(remedy.saves_bytes, whole)
    asides = (
        _SIDE_EFFECTS.get(remedy.changes or ""),
        "Its other steps measure the saving." if remedy.basis == "measured" else None,
    )
    verdict = {True: "saved: enough", False: "saved: too little", None: "saved"}[remedy.is_enough]
    yield saving, Cell(verdict), Cell(" ".join([remedy.advice, *filter(None, asides)]))
    if remedy.location:
        yield *_BLANK, code_cell(remedy.location)
