"""Open the bundles that `stormlog diagnose` writes."""

import re
import struct
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.events import Imported
from stormlog._model.format import RUN_FILE, converter
from stormlog._model.recording import Recording
from stormlog._storage.foreign.input import Input, decoded, too_large
from stormlog._storage.foreign.parsing import parse_json
from stormlog._storage.foreign.reader import Reader
from stormlog._storage.read.draft import Draft
from stormlog._storage.read.part import LARGEST_SEGMENT_BYTES
from stormlog._storage.read.reader import read_folder

# The first member, by which a bundle is known.
MACHINE_FILE = "stormlog-machine.json"

_MEMBER = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s10xIIIHH")
_WANTED = re.compile(r"(?:\w[\w-]{0,99}/)?\w[\w-]{0,99}\.(?:json|jsonl|csv)")


def _is_bundle(source: Input) -> bool:
    name = source.head[_LOCAL_HEADER.size :]
    return source.head.startswith(_MEMBER) and name.startswith(MACHINE_FILE.encode())


def _members(source: Input) -> Iterator[tuple[str, bytes]]:
    """`zipfile` starts from the index at the end, which a pipe or a cut file does not give it."""
    file, unpacked_bytes = source.open(), 0
    while not (header := file.read(_LOCAL_HEADER.size)).startswith(b"PK\x01\x02"):
        if len(header) < _LOCAL_HEADER.size:
            raise EOFError
        mark, checksum, packed_size, size, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if mark != _MEMBER:
            raise zlib.error
        if max(size, packed_size) > LARGEST_SEGMENT_BYTES:
            raise too_large(f"a file in {source.name}", LARGEST_SEGMENT_BYTES, "one of a bundle")
        name = file.read(name_size + extra_size)[:name_size].decode(errors="replace")
        packed = file.read(packed_size)
        if len(packed) < packed_size:
            raise EOFError
        source._check_expansion(unpacked_bytes := unpacked_bytes + size)
        content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1)
        if zlib.crc32(content) != checksum:
            raise zlib.error
        yield name, content


def _read(source: Input) -> Recording:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        damage = _unpack(source, folder)
        recording = read_folder(folder) if (folder / RUN_FILE).exists() else None
        if recording is None or not recording._sources:
            if damage:
                raise StormlogError(f"Cannot read {source.name}: {damage}, before its recording.")
            return _machine_only(source, folder / MACHINE_FILE)
    events = recording._events
    if damage:
        cut = Imported(format=READER.name, figures={}, partial=(damage,), notes=(), dump=False)
        fields = {"kind": cut.kind, **converter.unstructure(cut)}
        events = [(fields, recording._sources[0]), *events]
    return attrs.evolve(recording, path=source.path, events=events)


def _unpack(source: Input, folder: Path) -> str | None:
    try:
        for name, content in _members(source):
            if _WANTED.fullmatch(name):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
    except EOFError:
        return "the bundle is cut short"
    except zlib.error:
        return "the bundle is damaged"
    return None


def _machine_only(source: Input, path: Path) -> Recording:
    draft = Draft(source, READER.name)
    try:
        known = parse_json(decoded(path.read_bytes()))["versions"].items()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise StormlogError(f"Cannot read {source.name}: its {MACHINE_FILE} is damaged.") from None
    versions = ", ".join(f"{name} {version}" for name, version in known)
    draft.note(f"It holds no recording. Its {MACHINE_FILE} describes a machine with {versions}.")
    return draft.finish()


READER = Reader(name="Stormlog bundle", recognises=_is_bundle, read=_read)
