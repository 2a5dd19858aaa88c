"""The files of one writer's folder: find, replace and remove them, and no others."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from stormlog._model.format import EVENTS, INBOX, MANIFEST_FILE, SAMPLES
from stormlog._model.observations import OutOfMemory
from stormlog._process.originals import open, os
from stormlog._storage.write.atomic import DRAFT_SUFFIX, write_atomically

_ROLLUP = "-rollup"
_BLOCK_BYTES = 4096
_SEGMENT = re.compile(
    "|".join(
        re.escape(pattern).replace(r"\{\}", rf"\d{{6,}}(?:{_ROLLUP}|-\d{{6}})?")
        for pattern in (SAMPLES, EVENTS)
    )
)
# A kill can come before the event that names a snapshot. Earlier releases left the draft.
_OTHER_FILES = ("allocator-snapshot.pickle", "draft.tmp")
_WRITER_FOLDER = re.compile(r"(?:watcher|recorder|block)-[\w.-]+")


def segments(folder: Path, pattern: str) -> list[Path]:
    """In order. A roll-up stands for all the segments up to its number, even if they linger."""
    paths = _listed(folder, pattern)
    start = max((index for index, path in enumerate(paths) if is_rollup(path)), default=0)
    return paths[start:]


def _listed(folder: Path, pattern: str) -> list[Path]:
    start, _, end = pattern.partition("{}")
    names = [name for name in os.listdir(folder) if _SEGMENT.fullmatch(name)]
    paths = [folder / name for name in names if name.startswith(start) and name.endswith(end)]
    return sorted(paths, key=lambda path: (_number(path), is_rollup(path), path.name))


def _number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def is_rollup(path: Path) -> bool:
    return path.stem.endswith(_ROLLUP)


def lines(path: Path) -> Iterator[bytes]:
    """Its whole lines."""
    with open(path, "rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def events(paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    return decoded(line for path in paths for line in lines(path))


def decoded(records: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The events that are undamaged."""
    for line in records:
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(line)
            if isinstance(fields["kind"], str) and isinstance(fields["time_s"], int | float):
                yield fields


def encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def joined(lines: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, it does not hold each line as an object, at ten times the memory."""
    text = BytesIO()
    text.writelines(lines)
    return text.getvalue()


def replace_with_rollup(paths: list[Path], pattern: str, content: bytes) -> None:
    """`paths` are a folder's first segments."""
    rollup = paths[-1].with_name(pattern.format(f"{_number(paths[-1]):06}{_ROLLUP}"))
    # It holds the whole run so far, which a host that goes down must not take with it.
    write_atomically(rollup, content, sync=True)
    listed = _listed(rollup.parent, pattern)
    for path in listed[: listed.index(rollup)]:
        path.unlink(missing_ok=True)


def disk_bytes(path: Path) -> int:
    """As `du` counts it on most file systems."""
    return -(-path.lstat().st_size // _BLOCK_BYTES) * _BLOCK_BYTES


def is_writer_name(name: str) -> bool:
    return bool(_WRITER_FOLDER.fullmatch(name))


def remove_writer(folder: Path) -> None:
    """Remove what a writer put in its folder, and then the folder if nothing else is in it."""
    inbox = folder / INBOX
    if inbox.is_dir() and not inbox.is_symlink():
        remove_files(note for note in inbox.iterdir() if is_writer_name(note.name))
        remove_if_empty(inbox)
    plain = [path for path in _listed(folder, EVENTS) if is_plain(path)]
    failures = (fields for fields in events(plain) if fields["kind"] == OutOfMemory.kind)
    evidence = {name for fields in failures for name in fields.get("files") or ()}
    paths = list(folder.iterdir())
    remove_files(path for path in paths if f"{folder.name}/{path.name}" in evidence)
    names = {path: path.name.removesuffix(DRAFT_SUFFIX) for path in paths}
    remove_files(p for p, name in names.items() if _SEGMENT.fullmatch(name) or name in _OTHER_FILES)
    remove_files([folder / MANIFEST_FILE])
    remove_if_empty(folder)


def is_plain(path: Path) -> bool:
    """We make no links, so a link is somebody else's, whatever its name."""
    return path.is_file() and not path.is_symlink()


def remove_files(paths: Iterable[Path]) -> None:
    for path in list(filter(is_plain, paths)):
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
