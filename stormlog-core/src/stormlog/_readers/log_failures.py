"""Gather a log's messages into failures: few, however long the log is."""

import re
from collections.abc import Sequence

import attrs

from stormlog._analysis.oom.verdict import cause_of
from stormlog._analysis.oom_text.message import Message, continued
from stormlog._model.file_events import OomReported
from stormlog._model.oom.figures import Figures, settings_on
from stormlog._model.redaction import text
from stormlog._readers.log_lines import Line, Origin
from stormlog._readers.tracebacks import Trace

_MOST_ORIGINS = 64
_LONGEST_TEXT = 1000
# A message that recommends a setting is no sign that it is on.
_RECOMMENDED = re.compile(
    r"(?:tryset|considerset|maybe|pleaseset|suggest|recommend|hint:|tip:|ifyou)"
    r".{0,80}?(?:true|async|false|_mb:\d)"
)
_GOES_ON = re.compile(
    r"\b(?:retrying|skipping|falling back|trying again|autotuning failed with)\b", re.IGNORECASE
)
# Slurm's own reasons for a SIGKILL.
_CANCELLED = re.compile("dueto(?:timelimit|preemption)")
_NO_FAILURE = "thecallerindicatesthatthisisnotafailure"


@attrs.define
class _Failure:
    line: Line
    message: Message
    trace: Trace
    count: int = 1

    @property
    def has_request(self) -> bool:
        return self.message.figures.requested_bytes is not None

    @property
    def is_caught(self) -> bool:
        return self.message.went_on or bool(_GOES_ON.search(self.line.text))

    @property
    def cause(self) -> str:
        return cause_of(self.message.figures)[0]

    @property
    def doubt(self) -> tuple[bool, bool]:
        return self.message.wording.vague, self.message.figures.is_suspected

    def figures(self, settings: set[str]) -> Figures:
        """The message's, and what the text around it shows."""
        said, trace = self.message.figures, self.trace
        server = said.server or trace.server
        return attrs.evolve(said, server=server, settings=said.settings | trace.settings | settings)


@attrs.define
class _Stream:
    """One process's last failure of each kind, in the order in which they were last seen."""

    by_kind: dict[object, _Failure] = attrs.field(factory=dict)
    # A report of which more may follow.
    report: _Failure | None = None

    def close(self) -> None:
        if self.report:
            self.keep(self.report)
        self.report = None

    def keep(self, failure: _Failure) -> None:
        is_vague = failure.message.wording.vague
        kind = failure.cause, failure.doubt
        if earlier := self.by_kind.get(kind):
            failure.count += earlier.count
            # A launcher often repeats the message, without its traceback.
            # The driver's error code follows the line that has the size.
            if is_vague and earlier.has_request and not failure.has_request:
                return
            # A launcher's summary follows the line that names the rank.
            if earlier.message.rank is not None and failure.message.rank is None:
                return
            is_repeat = earlier.message.figures == failure.message.figures
            if is_repeat and earlier.trace != Trace() and not failure.trace.location:
                failure.line, failure.trace = earlier.line, earlier.trace
        self.by_kind[kind] = failure


class Failures:
    def __init__(self) -> None:
        self.left_out = 0
        # The allocator warned of a request that its caller could do without.
        self.made_do = False
        self.first_mention: int | None = None
        self._was_cancelled = False
        self._settings: set[str] = set()
        self._streams: dict[Origin, _Stream] = {}

    def notice(self, lines: Sequence[str], context: int) -> None:
        """Note settings and warnings. The first lines are only `context`, and were seen before."""
        seen, new = (
            "".join("".join(part).lower().split()) for part in (lines[:context], lines[context:])
        )
        blanked = _RECOMMENDED.sub(lambda match: " " * len(match[0]), seen + new)
        self._settings |= settings_on(blanked[len(seen) :])
        self.made_do |= _NO_FAILURE in new
        self._was_cancelled |= bool(_CANCELLED.search(new))

    def add(self, line: Line, message: Message, trace: Trace) -> None:
        if message.is_mention:
            self.first_mention = self.first_mention or line.number
            return
        # The kernel and the scheduler are no rank, whatever line theirs follows.
        is_system = message.figures.framework == "system"
        origin = Origin() if is_system else line.origin
        if origin not in self._streams and len(self._streams) >= _MOST_ORIGINS and not is_system:
            self.left_out += 1
            return
        stream = self._streams.setdefault(origin, _Stream())
        line = Line(line.number, origin, line.text.strip()[:_LONGEST_TEXT])
        if message.figures.may_be_pinned and trace.pins:
            message = attrs.evolve(message, figures=message.figures.as_pinned())
        failure = _Failure(line, message, Trace() if is_system else trace)
        if stream.report and (whole := continued(stream.report.message, message)):
            trace = failure.trace if failure.trace.location else stream.report.trace
            stream.report = _Failure(line, whole, trace)
        elif message.wording.report:
            stream.close()
            stream.report = failure
        else:
            stream.keep(failure)

    def _worth_telling(self) -> list[_Failure]:
        for stream in self._streams.values():
            stream.close()
        every = [one for stream in self._streams.values() for one in stream.by_kind.values()]
        if self._was_cancelled:
            every = [one for one in every if one.message.figures.symptom != "sigkill"]

        def is_echo(one: _Failure, of: _Failure) -> bool:
            if of.is_caught and one.line.number > of.line.number:
                return False
            if one.doubt > of.doubt:
                return one.cause in ("unknown", of.cause)
            # The driver's bare words, after or before those that tell what they were about.
            if one.message.wording.vague and (one.cause, of.cause) == ("unknown", "pinned_memory"):
                return True
            # A launcher repeats a rank's error without the rank's tag.
            is_repeated = one.line.origin == Origin() != of.line.origin
            return is_repeated and one.message.figures == of.message.figures

        told = [one for one in every if not any(is_echo(one, other) for other in every)]
        return sorted(told, key=lambda one: one.line.number)

    def reported(self) -> list[OomReported]:
        told = self._worth_telling()
        last = {one.line.origin: one for one in told if not one.message.wording.vague}
        return [
            OomReported(
                figures=one.figures(self._settings),
                location=one.trace.location,
                rank=one.line.origin.rank if one.message.rank is None else one.message.rank,
                pid=one.message.pid or one.line.origin.pid,
                line=one.line.number,
                text=text.message(one.line.text),
                count=1 if one.message.wording.vague else one.count,
                outlived=last.get(one.line.origin, one).line.number > one.line.number,
                caught=one.is_caught,
            )
            for one in told
        ]

    def cut_short(self) -> list[int]:
        return [one.line.number for one in self._worth_telling() if one.message.cut_short]
