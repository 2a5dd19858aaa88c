"""Keep what is known to be harmless of an error's message, a line of code or a name."""

import re
from collections.abc import Callable, Collection
from functools import cache, lru_cache

from stormlog._model.oom.wordings import WORDINGS
from stormlog._model.redaction.values import (
    HIDDEN,
    announces_secret,
    given,
    is_given,
    is_name,
    is_number,
    is_value,
)
from stormlog._model.redaction.words import is_word

_SHORTEST_GIVEN = 4
_LONGEST_SOURCE = 200
_MARKS = r"""\x00-\x1f\x7f-\x9f\u202a-\u202e\s,;:=()\[\]{}<>'"`|*"""
# A full stop, a slash or a hyphen does not end it, or a secret could pass as several words.
_TOKEN = re.compile(rf"[A-Za-z]+n't\b|[^{_MARKS}]+")
_CLOSING = re.compile(r"""[,;:.!?)\]}'"`]{0,8}$""")
# What the frameworks' and launchers' messages have besides words, and the analysis reads.
_PHRASE = re.compile(
    r"""(?x)
    <hidden> | \x1b\[[\d;]*[A-Za-z]
    | File\ "[^"@\n]{1,300}",\ line\ \d+(?:,\ in\ [\w<>.]+)?
    | (?<![\w/.@+~-])(?:
        [\w/.+-]{1,300}\.(?:py|pyx|cc|cpp|cu|c|h):\d{1,6}
        | (?:[a-z_]+\.){0,6}_?[A-Z][A-Za-z]{0,40}(?:Error|Exception|Warning|Interrupt|Exit)
        | (?:pid:?|[Pp]rocess)\ \d{1,7}
        | \d[\d.,]{0,30}(?:e\+\d\d)?\s?(?:[kKMGTPE]i?B|B|[Bb]ytes)
        | (?:shape|tensor|[a-z]{1,4}\d{1,2})\s?[(\[][\d, ]{1,200}[)\]]
        | (?:[Ss]ize|[Ll]imit|(?:Max)?InUse|rounded\ to|in\ pool|\w{1,30}_bytes_)[:=\s]\s*\d{1,20}
        | Free\ memory/Total\ memory:\ \d+/\d+ | limit\ \(\d+\ >\ \d+\)
        | (?:Required:|model\ length\ is)\ ?\d{1,9} | requested\ \d{1,9},\ available:\ \d{1,9}
        | (?:max_)?smem_bytes=\d+
        | (?:seq\ len|KV\ cache)\ \(\d{1,9}\) | (?:space=)?[vsc]mem | \([\d.]{1,9}/[\d.]{1,9}\ GiB\)
        | of\ size:\ \d{1,20} | allocating\ \d{1,20}-byte | data\ \(0x[\da-f]{1,8}
        | resource:\ triton_[a-z_]{1,40}\d{0,3} | OutOf(?:Resources|Memory)
        | --mem-fraction-static | gpu_memory_utilization | max_model_len | max_num_seqs
        | [\w/.+-]{0,300}(?:CUDACaching|CachingHost)Allocator\.(?:cpp|h)
        | (?:cuda|hip|cuMem)(?:Host(?:Alloc|Malloc|Register)|[Mm]allocHost|AllocHost)
        | SIG[A-Z]{3,6} | [a-z]{0,8}Error[A-Z][A-Za-z]+ | Default[A-Z]+Allocator | StatusOr
        | (?:CU|HIP|ROC|NVML|NCCL|UR)[A-Z]*_(?:STATUS|ERROR|RESULT|SUCCESS|LAUNCH)[A-Z_]*
        | (?:PYTORCH|XLA_PYTHON_CLIENT|TF_GPU|TF_FORCE_GPU)_[A-Z_]+(?:=(?=[a-z]+_))?
        | OP_REQUIRES | CoordinationService | ncclRemoteError | TensorFlow | NumPy | NoneType
        | expandable_segments | max_split_size_mb | cuda_?[Mm]alloc(?:_?[Aa]sync)?
        | torch_xla | function_node | oom[-_]kill | lib\w{1,30}\.so(?:\.\d+)*
        | (?:GPU_\d+|(?:xla_)?gpu_host|cuda_host)_bfc | mklcpu | (?:Max)?InUse
        | (?:non-)?PyTorch | e\.g\. | pin\ memory\ thread
        | [KMGT]i?B | \d{4}-\d\d-\d\d(?:[_T]\d\d:\d\d:\d\d)? | N/A | NaN | constraint=[A-Z_]+
        | (?:__wrapped__\w+)?/job:[a-z]+/replica:\d+/task:\d+/(?:device:)?[A-Za-z]+:\d+
        | /torch_[\d_]+ | /dev/shm(?:/nccl-\w{1,6})? | external/(?:xla|tsl|org_tensorflow)/[\w/.]+
        | (?:q?u?int|b?float|complex|datetime|timedelta|bf|[fisuc])(?:8|16|32|64|128) | mat[12]
        | \d{1,6}(?:[x+]\d{1,6}){1,7} | Op:[A-Z][A-Za-z]+(?:V?\dD?)?
    )(?![\w/@+~-]|\.\w)
    """
)
# Only a first sieve. The analysis reads the message in full.
MAY_BE_OOM = re.compile(
    r"(?i)out ?of ?(?:shared )?memory|alloc|MemoryError|No space left|out of resource|KV cache"
    r"|cache blocks|(?:enough|enough GPU|Free|low on) memory|shared memory|exceeded scoped"
    r"|too much shared data|NVML_SUCCESS"
)

_IN_CODE = re.compile(
    r"""(?xs)
    (?P<prefix>\b[rRbBfFuUtT]{1,2})?(?P<quote>"{3}|'{3}|"|')
        (?P<text>(?:\\.?|(?!(?P=quote))[^\\])*)(?P<end>(?P=quote)|$)
    | \#(?P<comment>.*)
    | (?<![\w.])(?P<number>0[xX][\da-fA-F]{9,}|\d{6,})(?![\w.])
    """
)
_BEFORE_KEY = re.compile(r"(?:[\w)\]]\[|\.(?:get|pop|setdefault)\()$")
_BEFORE_VALUE = re.compile(r"""([\w.-]+)["']?\]?\s*[:=]=?\s*$""")
_KEY = re.compile(r"""\[b?('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|-?\d+)\]""")
_FIELD = re.compile(r"(\{[\w.\[\]()!:=, ]*\})")


def message(text: str, known: Collection[str] = ()) -> str:
    """Words, numbers and the phrases that we parse stay, as do the names that are `known`."""
    # Of the same length, so that a place in one is a place in the other.
    rest = _PHRASE.sub(lambda phrase: "*" * len(phrase[0]), text)
    rest = _replace_given(rest, lambda value: "Z" * len(value[0]))
    kept, position, is_announced = [], 0, False
    for chunk in re.finditer(r"\S+", rest):
        start, end = chunk.span()
        doubt, is_announced = _first_doubt(chunk[0], known, is_announced)
        if doubt is not None:
            closing = _CLOSING.search(chunk[0], doubt + 1)
            kept += [text[position : start + doubt], HIDDEN]
            position = start + closing.start() if closing else end
    return re.sub(rf"{HIDDEN}(?: {HIDDEN})+", HIDDEN, "".join(kept) + text[position:])


def _first_doubt(chunk: str, known: Collection[str], is_announced: bool) -> tuple[int | None, bool]:
    """Where text with no space in it stops being harmless, and whether a secret is to follow."""
    if "@" in chunk.strip("@") or "://" in chunk:
        return len(chunk) - len(chunk.lstrip("'\"([<")), False
    for token in _TOKEN.finditer(chunk):
        word, before = (
            token[0].rstrip(".!?").removeprefix("/"),
            chunk[: token.start()],
        )
        if is_announced and word:
            return token.start(), False
        is_harmless = (
            not any(map(str.isalnum, word))
            or is_value(word.lstrip("#"))
            # What is assigned is data, whatever it spells.
            or (not before.endswith("=") and (is_word(word) or word in known or word in _parsed()))
        )
        if not is_harmless:
            return token.start(), False
        is_assigned = chunk[token.end() :].lstrip("'\"").startswith((":", "="))
        is_announced = is_assigned and announces_secret(word)
    return None, is_announced


@cache
def _parsed() -> set[str]:
    """The words by which out-of-memory messages are recognised."""
    patterns = (p for wording in WORDINGS for p in (wording.head, *wording.details))
    return {word for pattern in patterns for word in re.findall(r"[A-Za-z][\w-]+", pattern)}


def words_of(text: str) -> set[str]:
    """As `message` divides a text, for its `known`."""
    return {token.rstrip(".!?") for token in _TOKEN.findall(text)}


@lru_cache(maxsize=256)
def quoted(line: str) -> str:
    """A line of the program's source, as a report shows it."""
    return code(line.strip()[: 2 * _LONGEST_SOURCE])[:_LONGEST_SOURCE]


def code(line: str, *, is_source: bool = True) -> str:
    """Names and operators stay. Strings and comments are judged as messages are.

    In the program's source, and not in code that was generated, a key is a name too.
    """

    def judged(found: re.Match[str]) -> str:
        if found["number"]:
            return found[0] if is_number(found[0]) else HIDDEN
        if found["comment"] is not None:
            return "#" + message(found["comment"])
        text, prefix, before = found["text"], found["prefix"] or "", line[: found.start()][-100:]
        opens_item = before.rstrip()[-1:] in ("", "{", ",") and line.startswith(":", found.end())
        is_key = opens_item or _BEFORE_KEY.search(before)
        assigned = _BEFORE_VALUE.search(before)
        if text and assigned and announces_secret(assigned[1]):
            text = HIDDEN
        elif not (is_source and is_key and is_name(text) and not is_given(text)):
            parts = _FIELD.split(text) if "f" in prefix.lower() else [text]
            parts[::2] = [_literal(part) for part in parts[::2]]
            text = "".join(parts)
        return f"{prefix}{found['quote']}{text}{found['end']}"

    return _IN_CODE.sub(judged, line)


def _literal(text: str) -> str:
    # A mode, a dtype or an escape: "rb", "u1", "\n".
    return text if len(text) <= 2 or re.fullmatch(r"\\x..", text) else message(text)


def without_keys(path: str) -> str:
    """A path that a framework has spelled, such as `batch['ids']`, with its harmless keys only."""
    return _KEY.sub(lambda key: key[0] if is_value(key[1].strip("'\"")) else "[*]", path)


def without_given(name: str) -> str:
    """A name that the job gave on purpose, less the values of its environment and command line."""
    return _replace_given(name, lambda found: HIDDEN)


def _replace_given(text: str, replacement: Callable[[re.Match[str]], str]) -> str:
    for value in sorted(given(), key=len, reverse=True):
        # An error's message often shows a value's repr.
        for form in {value, repr(value)[1:-1]} if len(value) >= _SHORTEST_GIVEN else ():
            if form in text and not (is_value(form) or is_word(form) or MAY_BE_OOM.search(form)):
                text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", replacement, text)
    return text
