"""Measure and remove the files of one writer's folder, and no others."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stormlog._model.format import EVENTS, INBOX, MANIFEST_FILE
from stormlog._model.observations import OutOfMemory
from stormlog._storage import segments
from stormlog._storage.write.atomic import DRAFT_SUFFIX

_BLOCK_BYTES = 4096
# A kill can come before the event that names a snapshot. Earlier releases left the draft.
_OTHER_FILES = ("allocator-snapshot.pickle", "draft.tmp")
_WRITER_FOLDER = re.compile(r"(?:watcher|recorder|block)-[\w.-]+")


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
    events = segments.events(filter(is_plain, segments.on_disk(folder, EVENTS)))
    failures = (fields for fields in events if fields["kind"] == OutOfMemory.kind)
    evidence = {name for fields in failures for name in fields.get("files") or ()}
    remove_files(path for path in folder.iterdir() if f"{folder.name}/{path.name}" in evidence)
    remove_files(filter(_has_our_name, folder.iterdir()))
    remove_files([folder / MANIFEST_FILE])
    remove_if_empty(folder)


def _has_our_name(path: Path) -> bool:
    name = path.name.removesuffix(DRAFT_SUFFIX)
    return bool(segments.NAME.fullmatch(name)) or name in _OTHER_FILES


def is_plain(path: Path) -> bool:
    """We make no links, so a link is somebody else's, whatever its name."""
    return path.is_file() and not path.is_symlink()


def remove_files(paths: Iterable[Path]) -> None:
    for path in list(filter(is_plain, paths)):
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
