"""Read a log or a pasted error in constant memory, or the tables of nvidia-smi in it."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from io import TextIOWrapper
from typing import cast

import attrs

from stormlog._analysis.oom_text.hints import has_hint, hinted_ranges
from stormlog._analysis.oom_text.message import messages
from stormlog._base.errors import StormlogError
from stormlog._base.text import counted
from stormlog._model import series_names
from stormlog._model.events import DeviceSeen
from stormlog._model.oom.figures import Figures
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Device, Series
from stormlog._readers.log_failures import Failures
from stormlog._readers.log_lines import Line, Origin, bare_lines, server_of
from stormlog._readers.smi_drawn import FORMAT_NAME, Tables
from stormlog._readers.tracebacks import trace_of
from stormlog._readers.watch_screen import is_screen, screens
from stormlog._storage.foreign.input import Input
from stormlog._storage.foreign.reader import Reader
from stormlog._storage.read.draft import Draft

_BLOCK_CHARACTERS = 2**16
# In lines: how far a message is followed, and how far above its hint it may begin.
_OVERLAP, _LINES_BEFORE = 50, 15
# In lines: what a launcher and the other ranks usually print as a job dies.
_LONGEST_AFTERMATH = 500
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_NO_LOG = {
    "a script. `stormlog run` records one": re.compile(r"#!|(?:from [\w.]+ )?import [\w.]+"),
    "JSON of no known kind": re.compile(r'\{\s*\n\s*"|\[\s*(?:[{"]|\[\s*[\d{])|\{.*\Z'),
    "HTML or XML of no known kind": re.compile(r"<(?:\?xml|!doctype|html|svg)", re.I),
}
_ONLY_SEARCHED = (
    "Stormlog read it as a log, and only searched it for the error messages that it knows. That"
    " shows nothing of a job's memory use or leaks, and a job that is killed for its memory often"
    " prints no error. To measure a job, use `stormlog run`."
)


def _is_text(source: Input) -> bool:
    # A crash can leave a hole of zeros in a log.
    text = re.sub("\0{64,}", "", source.text_head)
    binary = len(_CONTROL.findall(text)) + text.count("\0") + text.count("\ufffd") / 20
    return bool(text.strip()) and binary < 0.02 * len(text)


@attrs.define(slots=False)
class _Block:
    text: str
    first_line: int

    def has_hint(self, before: "_Block") -> bool:
        return has_hint(before.text[-64:] + self.text)

    @cached_property
    def lines(self) -> list[Line]:
        return list(bare_lines(self.text, self.first_line)) if self.text else []

    @cached_property
    def raw_lines(self) -> list[str]:
        return self.text.split("\n")


def _texts(source: Input) -> Iterator[str]:
    """Whole lines, unless one is longer than a block."""
    file = source.open_text()
    if is_screen(source.text_head):
        cast(TextIOWrapper, file).reconfigure(newline="")
        yield from screens(file)
    while text := file.read(_BLOCK_CHARACTERS):
        yield text + file.readline(_BLOCK_CHARACTERS)


def _blocks(source: Input, tables: Tables) -> Iterator[_Block]:
    """An empty block is the last. `tables` is shown those that may hold one."""
    number, is_open, before = 1, False, _Block("", 1)
    for text in _texts(source):
        block = _Block(text, number)
        if is_shown := tables.may_be_in(text):
            # A table's date stands above the words by which it is known.
            tables.read(before.lines[-3:] + block.lines)
        yield block
        before = _Block("", 1) if is_shown else block
        number += text.count("\n")
        is_open = not text.endswith("\n")
    yield _Block("", number + is_open)


def _hinted_blocks(blocks: Iterator[_Block], draft: Draft) -> Iterator[tuple[_Block, ...]]:
    """Each block in which a message may start, between its neighbours."""
    before, is_hinted = _Block("", 1), None
    for block, after in itertools.pairwise(blocks):
        is_hinted = block.has_hint(before) if is_hinted is None else is_hinted
        # A message may start at the very end of a block, and have its hint in the next.
        is_next_hinted = after.has_hint(block)
        if is_hinted or is_next_hinted:
            yield before, block, after
        before, is_hinted = block, is_next_hinted
        draft.figures["lines"] = after.first_line - 1


def _read(source: Input) -> Recording:
    draft, failures, tables = Draft(source, READER.name), Failures(), Tables()
    for before, block, after in _hinted_blocks(_blocks(source, tables), draft):
        _scan(before.lines, block, after.lines, failures)
    reported, line_count = failures.reported(), draft.figures.get("lines") or 0
    if not reported and tables.are_the_subject(line_count):
        draft = Draft(source, FORMAT_NAME)
        tables.add_to(draft)
        return draft.finish(dump=tables.count == 1)
    for event in reported:
        draft.event(event)
    for figures in {e.figures.device: e.figures for e in reported if not e.outlived}.values():
        _add_device(draft, figures)
    for number in failures.cut_short():
        draft.partial(f"the message on line {number:,} is cut short")
    last = max((event.line or 0 for event in reported if not event.caught), default=0)
    if last and not source._damage and line_count - last > _LONGEST_AFTERMATH:
        draft.note(
            f"The log goes on for {line_count - last:,} lines after the last error, and cannot show"
            " whether the job survived it."
        )
    if failures.left_out:
        draft.note(f"Left out {counted(failures.left_out, 'message')}, from too many processes.")
    if failures.made_do:
        draft.note("The allocator warned that it got less than it asked for, but went on.")
    if not reported:
        _refuse_other_text(source)
        draft.note("No out-of-memory error was found in this text.")
        draft.note(_ONLY_SEARCHED)
        if line := failures.first_mention:
            draft.note(f"Line {line:,} only mentions one, as a hint, a comment or code does.")
    if tables.count:
        draft.note(
            f"The table of nvidia-smi near line {tables.first_line:,} may show another moment than"
            " the job's peak, and is left out. To read it, analyze it alone."
        )
    return draft.finish(dump=True)


def _scan(before: list[Line], block: _Block, after: list[Line], failures: Failures) -> None:
    """Take the messages that start in `block`. Each process's output is read apart."""
    by_origin: dict[Origin, tuple[list[Line], ...]] = defaultdict(lambda: ([], [], []))
    for part, some in enumerate((before, block.lines, after)):
        for line in some:
            by_origin[line.origin][part].append(line)
    found = []
    for earlier, own, later in by_origin.values():
        stream = earlier + own + later[:_OVERLAP]
        texts, skipped = [line.text for line in stream], max(len(earlier) - _OVERLAP, 0)
        for near in hinted_ranges(texts[skipped:], _LINES_BEFORE, _OVERLAP) if own else ():
            start = skipped + near.start
            excerpt = texts[start : skipped + near.stop]
            failures.notice(excerpt, context=max(len(earlier) - start, 0))
            for message in messages(excerpt):
                if len(earlier) <= (index := start + message.line) < len(earlier) + len(own):
                    found.append((stream[index], message, trace_of(texts, index)))
    for line, message, trace in sorted(found, key=lambda item: item[0].number):
        server = trace.server or server_of(block.raw_lines[line.number - block.first_line])
        failures.add(line, message, attrs.evolve(trace, server=server))


def _add_device(draft: Draft, figures: Figures) -> None:
    name = figures.device or "device"
    reserved, outside = figures.reserved_bytes, figures.outside_bytes
    readings = {
        Series(series_names.ALLOCATED, name): figures.allocated_bytes,
        Series(series_names.RESERVED, name): reserved,
        Series(series_names.DRIVER, name): None
        if reserved is None or outside is None
        else reserved + outside,
        Series(series_names.FREE, name, scope="device"): figures.free_bytes,
    }
    if name != HOST and figures.allocated_bytes is not None:
        draft.event(DeviceSeen(device=Device(name=name, capacity_bytes=figures.capacity_bytes)))
        for series, value in readings.items():
            if value is not None:
                draft.samples(series, [0.0], [value])


def _refuse_other_text(source: Input) -> None:
    start = source.text_head.strip()
    for kind, pattern in _NO_LOG.items():
        if pattern.match(start) or ("script" in kind and source.path.suffix == ".py"):
            raise StormlogError(f"{source.name} is not a recording or a log, but {kind}.")


READER = Reader(name="log", recognises=_is_text, read=_read, last_resort=True)
