"""Name the native calls behind an allocation, and the files that they are in. For a frozen copy."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from stormlog._census.native.window import memray
from stormlog._model.origins.calls import Frame
from stormlog._process.host.mappings import mapped_files
from stormlog._process.interpreter import address_of
from stormlog._process.libc import libc, memory_file
from stormlog._process.originals import open, os

_ADDRESS = re.compile(rb"NATIVE_FRAME_ID ip=(\w+|\(nil\)) index=(\d+)")
_RUNS_PYTHON = ("_PyEval_EvalFrame", "_TAIL_CALL_")
# With the bridges that only pass calls on.
_OF_THE_SYSTEM = re.compile(
    r"/(?:lib(?:c|stdc\+\+|gcc_s|pthread|ffi)[.-]|lib-dynload/|_cffi_backend|ld-)"
)
_DEEPEST, _FIRST_BYTES, _OUTPUT = 48, 2**17, 1
_RUST_SIGNS = {"$LT$": "<", "$GT$": ">", "$u20$": " ", "$C$": ",", "..": "::"}
_RUST_TRAIT = re.compile(r"^_?<(\S+) as .*?>::")
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\{[^{}]*\}|\[[^][]*\]")
_RUST_HASH_OR_CLONE = re.compile(r"::h[0-9a-f]{16}|\.\w.*|::\S*\$.*")


class NativeStacks:
    def __init__(self, capture: bytes, records: Iterable[Any]) -> None:
        # memray would ask those servers for symbols.
        os.unsetenv("DEBUGINFOD_URLS")
        wanted, length = max((each.native_stack_id for each in records), default=0), _FIRST_BYTES
        # What is allocated again and again comes early, and to dump all takes seconds.
        while len(frames := _addresses(capture[:length])) < wanted and length < len(capture):
            length *= 4
        self._frames = [(0, 0), *frames]
        self._files = mapped_files()
        self._starts = [file.start for file in self._files]
        self._interpreter = self._file_at(address_of("PyEval_EvalCode"))

    def of(self, record: Any) -> Iterator[Frame]:
        """As far as the Python that called them, innermost first, and without the interpreter's."""
        index, named = record.native_stack_id, 0
        for depth in count(1):
            if not 0 < index < len(self._frames) or depth > _DEEPEST:
                return
            address, index = self._frames[index]
            # One address is several functions where they were inlined.
            functions = [each[0] for each in record.native_stack_trace(depth)[named:]]
            named += len(functions)
            if any(function.startswith(_RUNS_PYTHON) for function in functions):
                return
            file = self._file_at(address)
            if file and file != self._interpreter and not _OF_THE_SYSTEM.search(file):
                yield from (Frame(file, 0, plain_name(each)) for each in functions or [""])

    def _file_at(self, address: int) -> str | None:
        file = self._files[bisect(self._starts, address) - 1]
        return os.fsdecode(file.path) if file.start <= address < file.end else None


def as_a_file(content: bytes) -> str:
    path = f"/proc/self/fd/{memory_file()}"
    with open(path, "wb") as file:
        file.write(content)
    return path


def _addresses(capture: bytes) -> list[tuple[int, int]]:
    """Each frame's address and its caller's number. memray tells them only in its dump."""
    os.dup2(memory_file(), _OUTPUT)
    with suppress(OSError):  # its header may have been cut
        memray().dump_all_records(as_a_file(capture))
    libc().fflush(None)
    with open(f"/proc/self/fd/{_OUTPUT}", "r+b") as dump:
        found = _ADDRESS.findall(dump.read())
        dump.truncate(0)
    return [(int(address, 16) if address.isalnum() else 0, int(n)) for address, n in found]


def plain_name(symbol: str) -> str | None:
    """A function of C, C++ or Rust, without its types. None if it has no readable name."""
    if symbol.startswith(("_ZN", "_R", "<unknown>")):
        return None
    for sign, meaning in _RUST_SIGNS.items():
        symbol = symbol.replace(sign, meaning)
    symbol, changes = _RUST_TRAIT.sub(r"\1::", symbol.replace("(anonymous namespace)::", "")), 1
    while changes:
        symbol, changes = _INNERMOST_BRACKETS.subn("", symbol)
    words = [word for word in _RUST_HASH_OR_CLONE.sub("", symbol).split() if word != "const"]
    return words[-1].strip(":").replace("::::", "::") if words else None
