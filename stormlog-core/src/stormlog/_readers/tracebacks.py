"""Read the traceback that a log shows above an error."""

import re
from collections.abc import Iterator, Sequence

import attrs

from stormlog._model.oom import calls
from stormlog._model.records import Location
from stormlog._model.redaction.text import quoted
from stormlog._readers.frames import is_users

_FRAMES = [
    re.compile(pattern)
    for pattern in (
        r'File "(?P<file>[^"]+)", ?line ?(?P<line>\d{1,9}), ?in ?(?P<function>\S+)',
        # IPython, new and old
        r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+))?",
        r"^(?P<file><ipython-input-\S+>|\S+\.py) in (?P<function>[\w<>]+)",
        # IPython again, rich and pytest
        r"^(?:File )?(?P<file>\S+\.py):(?P<line>\d{1,9})[,:]? in (?P<function>[\w.<>]+)",
    )
]
_ARROW = re.compile(r"^(?:-+>|❱) *(\d{1,9})[ │]*(.*)")
_ERROR = re.compile(r"^[\w.]+(?:Error|Exception)(?::|$)")
_OF_MEMORY = re.compile("Memory|ResourceExhausted|(?:Xla|Jax)Runtime|Nccl|DistBackend|: Caught ")
_XLA_SOURCE = re.compile(r'source_file="([^"]+)" source_line=(\d{1,9})')
# In lines: the most between two frames, the height of a traceback, and that of XLA's report.
_GAP, _TALLEST, _XLA_REPORT = 30, 2000, 40
_LONGEST_LINE = 1000


@attrs.frozen(kw_only=True)
class Trace:
    """What the calls that led to an error show."""

    location: Location | None = None
    server: str | None = None
    settings: frozenset[str] = frozenset()
    pins: bool = False


def trace_of(lines: Sequence[str], error: int) -> Trace:
    """`lines` are those of one process, and its error message is at index `error`."""
    sources = list(_frames(lines, error))
    frames = [frame for frame, _ in sources]
    files = [frame.file for frame in frames]
    own = next((frame for frame in frames if is_users(frame.file)), None)
    if own and own.source:
        own = attrs.evolve(own, source=quoted(own.source))
    return Trace(
        location=own or _in_xla_report(lines[error : error + _XLA_REPORT]),
        server=calls.server_in(files),
        settings=calls.settings_in(files),
        pins=calls.pins((frame.file, source) for frame, source in sources),
    )


def _frames(lines: Sequence[str], error: int) -> Iterator[tuple[Location, str]]:
    """Innermost first, each with all the lines of its call."""
    below = error
    for index in range(error - 1, max(error - _TALLEST, -1), -1):
        text = lines[index][:_LONGEST_LINE].strip()
        # The error's own first line may have been wrapped, or lead into a longer explanation.
        is_another_error = index < error - 2 and _ERROR.match(text) and not _OF_MEMORY.search(text)
        if below - index > _GAP or is_another_error or text.startswith("Traceback (most"):
            break
        if frame := _frame(text, lines[index + 1 : below]):
            # IPython and rich show the call's surroundings too.
            is_plain = text.startswith('File "')
            yield frame, " ".join(lines[index + 1 : below]) if is_plain else frame.source or ""
            below = index


def _frame(text: str, following: Sequence[str]) -> Location | None:
    rest = [line[:_LONGEST_LINE].strip() for line in following]
    if text.startswith('File "'):
        while rest and not _FRAMES[0].match(text):
            text += rest.pop(0)
    found = next(filter(None, (pattern.match(text) for pattern in _FRAMES)), None)
    if found is None:
        return None
    line, source = found.groupdict().get("line"), rest[0] if rest else None
    if arrow := next(filter(None, map(_ARROW.match, rest)), None):
        line, source = arrow.groups()
    if line is None:
        return None
    is_source = source and not _ERROR.match(source) and not source.startswith("File ")
    return Location(
        file=found["file"],
        line=int(line),
        function=found["function"],
        source=source if is_source else None,
    )


def _in_xla_report(lines: Sequence[str]) -> Location | None:
    """XLA lists a program's buffers, largest first, each with the line that it comes from."""
    for file, line in _XLA_SOURCE.findall("\n".join(lines)):
        if is_users(file):
            return Location(file=file, line=int(line))
    return None
