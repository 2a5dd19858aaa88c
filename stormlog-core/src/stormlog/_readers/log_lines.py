"""Take from a log's lines what launchers, loggers and terminals have added to them."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

# Colour codes, also as `cat -v`, `less`, a browser, JSON and syslog spell them.
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|␛|\\u001[bB]|\\x1[bB]|\\033|#033)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
)
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d(?:/\d{4})?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_PREFIX = re.compile(
    r"\s*(?:"
    # torchrun, mpirun, srun --label, Ray and vLLM
    r"\[(?:(?i:rank)[ _:=]?|default)(?P<rank>\d{1,7})(?:/\d+)?\]:?"
    r"|\[\d+,(?:mpirank:)?(?P<mpi>\d{1,7})(?:,[\w-]+)?\]<std(?:out|err)>:"
    # After TensorRT's level, the number is the error's code.
    r"|(?:(?i:rank) ?)?(?<!\[[EW]\] )(?P<task>\d{1,5}):(?: |$)|\[(?P<pmi>\d{1,5})\] "
    r"|\((?:[\w.:-]+(?:\([\w.()<>-]{0,80}\))? )?(?:rank=(?P<worker>\d{1,7}) )?pid=(?P<pid>\d{1,9})"
    r"[^()]*\)|\(raylet[^()]*\)"
    # What follows the time in SGLang's.
    r"|(?:[A-Z]P\d{1,4} ?){1,4}\]"
    # docker compose, kubectl --prefix and pdsh
    r"|(?P<service>[\w.-]+[-_]\d+) +\| |\[(?P<pod>pod/[\w./-]+|[a-z][\w.-]*-\d+)\]:?"
    r"|(?P<host>\d+(?:\.\d+){3}|(?i:worker|node|gpu|host)[\w.-]*\d): "
    # Times, levels and the logger's own source line.
    rf"|\[?(?:{_DATE}[T _])?{_CLOCK}\]?:?(?: std(?:out|err) [FP] )?|\[ *\d+\.\d+\]"
    rf"|\[?[IWEF]\d{{4}} {_CLOCK}(?: +\d+)?|[A-Z][a-z]{{2}} +\d+ {_CLOCK} \S+ [\w./\[\]-]+:"
    r"|1\d{9}\.\d+ |\d+\.\ds\s+\d+\s|\[(?=[^][]*[A-Za-z])[^][]{1,60}\](?:: ?|(?=[ \[]|$))"
    r"|- [\w.]+ (?=- )|[\w.]+:[\w<>]+:\d+ - "
    rf"|{_LEVEL}\b(?::[\w.]+(?<!Error):|:)?|(?:[IWEF] +(?:\d+ )?|\[)?\S+\.(?:py|cc|cpp|h):\d+\]"
    # pytest, quotation, and the rules of a box or a logger.
    r"|E {3}|> |[|│-](?: |$))"
)
# The names of vLLM's processes, its logger's format, and SGLang's.
_SERVER = re.compile(
    r"(?P<vllm>\((?:Vllm|EngineCore|APIServer|Worker_[A-Z]P\d|RayWorkerWrapper)"
    r"|(?:INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d \[?[\w./]+\.py:\d+\])"
    r"|(?P<sglang>\d\d (?:[A-Z]P\d+ )*TP\d+(?: [A-Z]P\d+)*\])"
)
# A rank may write before another, or a progress bar, has ended its line.
_ANOTHER_RANK = re.compile(r"(?<=\S)(?<!\d\]:)(?=\[rank\d+\]:)")
_BORDER = " \t│|"
# A line with no tag of its own may be the rest of a tagged one that a terminal wrapped.
_MOST_WRAPS = 12
_LONGEST_PREFIX = 300


class Origin(NamedTuple):
    """The process that printed a line, as far as its tags tell."""

    rank: int | None = None
    pid: int | None = None
    host: str | None = None


class Line(NamedTuple):
    number: int
    origin: Origin
    text: str


def bare_lines(text: str, first_number: int) -> Iterator[Line]:
    origin, untagged = Origin(), 0
    text = _ESCAPES.sub("", text).replace("\xa0", " ")
    for number, raw in enumerate(text.removesuffix("\n").split("\n"), first_number):
        for content in _unpacked(raw):
            tags: dict[str, str] = {}
            start = 0
            while prefix := _PREFIX.match(content, start):
                start = prefix.end()
                if prefix.lastgroup:
                    tags |= {name: tag for name, tag in prefix.groupdict().items() if tag}
            untagged = 0 if tags else untagged + 1
            if tags:
                origin = _origin(tags)
            elif untagged > _MOST_WRAPS or content.startswith("Traceback"):
                origin = Origin()
            yield Line(number, origin, content[start:].rstrip(_BORDER))


def server_of(raw_line: str) -> str | None:
    """The inference server whose prefix the line has."""
    found = _SERVER.search(_ESCAPES.sub("", raw_line[:_LONGEST_PREFIX]))
    return found.lastgroup if found else None


def _unpacked(line: str) -> list[str]:
    """A structured log or a notebook keeps a whole traceback in one JSON string."""
    stripped = line.strip().removesuffix(",")
    if stripped.startswith(('{"', '"')):
        try:
            record = json.loads(stripped, strict=False)
        except (ValueError, RecursionError):
            return line.replace('\\"', '"').split("\\n")
        values = record.values() if isinstance(record, dict) else [record]
        texts = [value for value in values if isinstance(value, str) and " " in value]
        return [part for text in texts for part in text.splitlines()] or [line]
    return _ANOTHER_RANK.split(line) if "[rank" in line else [line]


def _origin(tags: dict[str, str]) -> Origin:
    rank = next(filter(None, map(tags.get, ("rank", "mpi", "task", "pmi", "worker"))), None)
    pid, host = tags.get("pid"), tags.get("service") or tags.get("pod") or tags.get("host")
    return Origin(int(rank) if rank else None, int(pid) if pid else None, host)
