"""Find the out-of-memory messages in a text, and read their figures."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import attrs

from stormlog._analysis.oom_text.mentions import is_mention
from stormlog._model.oom.calls import SERVERS
from stormlog._model.oom.figures import ROUNDING, Figures
from stormlog._model.oom.wording import SIZE, Wording, compiled
from stormlog._model.oom.wordings import RAISED, WORDINGS, XLA_FRAMEWORKS
from stormlog._model.records import HOST

# In characters: how far a message's details may lie from its start, and its exception's name.
_REACH, _BEFORE = 2500, 300
_OTHER_PROCESS = re.compile(r"Process\d+has([\d.]+(?:bytes|[KMGT]iB))")
# How a DataLoader and PyTorch's C++ say where the driver's error came from.
_WHILE_PINNING = re.compile(r"inpinmemorythread|CachingHostAllocator")
_PINNING_REACH = 2000
_BITS = {"bool": 8, "half": 16, "float": 32, "double": 64}
# XLA and its allocator speak alike in all three frameworks.
_SPEAKERS = {
    "torch": re.compile(r"torch_xla|BadStatusOraccess"),
    "jax": re.compile(r"XlaRuntimeError|JaxRuntimeError|external/(?:xla|tsl|org_tensorflow)/"),
    "tensorflow": re.compile(r"ResourceExhaustedError|OP_REQUIRES"),
}


@attrs.frozen(kw_only=True)
class Message:
    wording: Wording
    figures: Figures
    # The index of the line on which it starts.
    line: int
    pid: int | None = None
    rank: int | None = None
    # The tool says that it made do without the memory.
    went_on: bool = False
    # A hint, a comment or source code, which only speaks of the error.
    is_mention: bool = False

    @property
    def cut_short(self) -> bool:
        """PyTorch ends with the memory that it has reserved."""
        has_reserved = any("reserved in total" in detail for detail in self.wording.details)
        return has_reserved and self.figures.reserved_bytes is None


def parse_oom(text: str, *, or_symptom: bool = False) -> Figures | None:
    """The figures of an error, given as "Type: message". None if it is no out-of-memory error."""
    every = [one for one in messages(text.splitlines()) if not one.is_mention]
    found = [one for one in every if not one.wording.symptom] or (every if or_symptom else [])
    if not found:
        return None
    first = min(found, key=lambda one: one.wording.vague)
    for later in found[found.index(first) + 1 :]:
        first = continued(first, later) or first
    return first.figures


def continued(earlier: Message, later: Message) -> Message | None:
    """The two as one, if they are parts of one report."""
    old, new = earlier.figures, later.figures
    if not earlier.wording.report or later.wording.report != "joins" or old.killed != new.killed:
        return None
    if earlier.pid and later.pid and earlier.pid != later.pid:
        return None
    # Several threads may fail at once, and the allocator's statistics hold for them all.
    both_ask = old.requested_bytes and new.requested_bytes
    if both_ask and not agree(old.requested_bytes, new.requested_bytes) and not old.capacity_bytes:
        return None
    known = attrs.asdict(new, recurse=False, filter=lambda _, value: bool(value))
    return Message(
        wording=later.wording if earlier.wording.vague else earlier.wording,
        figures=attrs.evolve(old, **known),
        line=later.line,
        pid=later.pid or earlier.pid,
    )


def messages(lines: Sequence[str]) -> Iterator[Message]:
    """In the order of the text."""
    pieces = ["".join(line.split()) for line in lines]
    text, starts = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
    heads = _heads(text)
    found, columns = [], lru_cache(1)(_columns)
    firm = [head.start() for head, wording in heads if not wording.vague] + [len(text)]
    for head, wording in heads:
        start = head.start()
        end = min(firm[bisect.bisect_right(firm, start)], start + _REACH)
        fields = head.groupdict()
        for pattern in map(compiled, wording.details):
            if detail := pattern.search(text[start:end]):
                fields |= detail.groupdict()
        known = {name: value for name, value in fields.items() if value is not None}
        figures = _figures(wording, known, text[start:end], text[max(start - _BEFORE, 0) : start])
        around = max(start - _PINNING_REACH, 0), start + _BEFORE
        if figures.may_be_pinned and _WHILE_PINNING.search(text, *around):
            figures = figures.as_pinned()
        line = bisect.bisect_right(starts, start) - 1
        places = columns(lines[line])
        begin = places[start - starts[line]]
        last = places[min(head.end() - 1 - starts[line], len(places) - 1)]
        has_figures = bool(figures.requested_bytes or figures.allocated_bytes or figures.tokens)
        is_talk = is_mention(lines, line, begin, last + 1, has_figures)
        found.append(
            Message(
                wording=wording,
                figures=figures,
                line=line,
                pid=_count(known, "pid"),
                rank=_count(known, "rank"),
                went_on="went_on" in known,
                is_mention=is_talk,
            )
        )

    explained = {one.line + n for one in found for n in ((0,) if one.is_mention else (-2, -1, 0))}
    for number, content in enumerate(lines):
        if "emory" in content and number not in explained:
            found += _raised(lines, number)
    return iter(sorted(found, key=lambda one: one.line))


def _raised(lines: Sequence[str], line: int) -> list[Message]:
    indent = len(lines[line]) - len(lines[line].lstrip())
    for wording in RAISED:
        if head := compiled(wording.head).search(lines[line].strip()):
            begin = indent + head.end() - len(head[0].lstrip(": "))
            is_talk = is_mention(lines, line, begin, indent + head.end(), has_figures=False)
            figures = _figures(wording, {}, "", "")
            return [Message(wording=wording, figures=figures, line=line, is_mention=is_talk)]
    return []


def _count(fields: dict[str, str], name: str) -> int | None:
    return int(fields[name][:9]) if name in fields else None


def _columns(line: str) -> list[int]:
    """Where each character stands that is no white space, and then the line's length."""
    return [*(column for column, letter in enumerate(line) if not letter.isspace()), len(line)]


def _heads(text: str) -> list[tuple[re.Match[str], Wording]]:
    taken = bytearray(len(text))
    heads = []
    for wording in WORDINGS:
        for head in compiled(wording.head).finditer(text):
            if taken.find(1, *head.span()) < 0:
                taken[head.start() : head.end()] = b"\1" * len(head[0])
                heads.append((head, wording))
    return sorted(heads, key=lambda pair: pair[0].start())


def _figures(wording: Wording, fields: dict[str, str], text: str, before: str) -> Figures:
    def size(name: str) -> int | None:
        return _bytes(fields[name], wording.unit) if name in fields else None

    # Early PyTorch rounds down to whole GB, and so says "0GB".
    requested = _array_bytes(fields) or size("requested") or None
    capacity, allocated, reserved = size("capacity"), size("allocated"), size("reserved")
    cached, temp = size("cached"), size("temp")
    if allocated is not None and cached is not None:
        reserved = allocated + cached
    free, used = size("free"), size("used")
    # With no cap, or under WSL, PyTorch prints 2**64 for these.
    own, allowed, *listed = (
        None if count and capacity and count > capacity else count
        for count in (size("own"), size("allowed"), *map(_bytes, _OTHER_PROCESS.findall(text)))
    )
    own, others = _own_and_others(own, sorted(filter(None, listed)), reserved, capacity, free)
    outside = size("outside") if own is None or reserved is None else max(own - reserved, 0)

    framework = wording.framework
    if framework in (None, *XLA_FRAMEWORKS):
        near = before + text[:100]
        framework = next((name for name, s in _SPEAKERS.items() if s.search(near)), framework)
    flags = {
        "compiled_program": agree(requested, temp),
        "pinned": fields.get("allocator", "").endswith("host_bfc"),
    } | ({wording.flag: True} if wording.flag else {})
    return Figures(
        framework=framework,
        server=framework if framework in SERVERS else None,
        device=_device(wording, fields),
        symptom=wording.symptom,
        tokens=_count(fields, "tokens"),
        cache_tokens=_count(fields, "cache_tokens"),
        **flags,
        requested_bytes=requested,
        capacity_bytes=capacity,
        allocated_bytes=allocated,
        private_pool_bytes=size("private"),
        reserved_bytes=reserved,
        free_bytes=max(capacity - used, 0) if capacity and used else free,
        allowed_bytes=allowed,
        other_processes_bytes=others,
        outside_bytes=outside,
        settings=frozenset([wording.setting] if wording.setting else ()),
    )


def _own_and_others(
    own: int | None, listed: list[int], reserved: int | None, capacity: int | None, free: int | None
) -> tuple[int | None, int | None]:
    """What this process holds of the device, and what the others do. `listed` is ascending."""
    if capacity and sum(listed) > (capacity - (free or 0)) * (1 + ROUNDING):
        # gVisor lists all of a sandbox's processes as one, and may give each the size of all.
        listed = sorted(set(listed) - {own})
    if own is None and reserved is not None and listed:
        # In a container the process does not know its own id, and is listed among the others.
        own = next((count for count in listed if count >= reserved * (1 - ROUNDING)), None)
        # Where the allocator counts memory that is not on the device, its total is no guide.
        if own is None and capacity and sum(listed) + reserved > capacity * (1 + ROUNDING):
            own = listed[-1]
        if own is not None:
            listed.remove(own)
    if own is not None and capacity and free is not None and own < (reserved or 0) * (1 - ROUNDING):
        # Tensors that are not on the device must not be taken to fill it.
        return own, max(sum(listed), capacity - free - own)
    return own, sum(listed) if listed or own is not None else None


def agree(one: int | None, other: int | None) -> bool:
    """Whether two figures are the same but for rounding."""
    return bool(one and other and math.isclose(one, other, rel_tol=ROUNDING))


def _device(wording: Wording, fields: dict[str, str]) -> str | None:
    if "index" in fields:
        backend = fields.get("backend", "CUDA").lower().replace("hip", "cuda")
        return f"{backend}:{fields['index']}"
    named = f"{fields.get('allocator', '')} {fields.get('device', '')}".upper()
    if "CPU" in named or "HOST" in named:
        return HOST
    gpu = re.search(r"GPU[:_](\d+)", named)
    return f"GPU:{gpu[1]}" if gpu else wording.device


def _array_bytes(fields: dict[str, str]) -> int | None:
    dtype = fields.get("dtype", "")
    width = re.fullmatch(r"[a-z]+(\d+)", dtype)
    bits = int(width[1]) if width else _BITS.get(dtype)
    lengths = [int(length) for length in re.findall(r"\d{1,20}", fields.get("shape", ""))[:32]]
    count = math.prod(lengths) * bits // 8 if bits and "shape" in fields else None
    return count if count and count < 2**100 else None


def _bytes(size: str, default_unit: str = "B") -> int | None:
    match = SIZE.fullmatch(size)
    if match is None or len(match[1]) > 30:
        return None
    number = match[1].replace(",", "")
    # They all mean powers of 1024, also where they write "GB" or "kB".
    scale: int = 1024 ** "BKMGTPE".index((match[2] or default_unit)[0].upper())
    return int(number) * scale if number.isdecimal() else round(float(number) * scale)
