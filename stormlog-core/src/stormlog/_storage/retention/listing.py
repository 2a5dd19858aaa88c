"""List the recordings in a folder without loading them, and remove them and nothing else."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.events import Ended
from stormlog._model.format import (
    EVENTS,
    FORECAST_FILE,
    MANIFEST_FILE,
    NO_RECORDER_FILE,
    NOTE,
    NOTES_FOLDER,
    RETRIES_FILE,
    RUN_FILE,
    Closed,
    Header,
    Manifest,
    read_header,
)
from stormlog._storage import segments
from stormlog._storage.liveness import SILENCE_TO_DELETE_S, is_recent, may_be_writing
from stormlog._storage.rendezvous.claims import MEMBERS_FOLDER
from stormlog._storage.retention import files

_SEAT = re.compile(r"seat-\d+-(?:\d+|x[0-9a-f]+)(?:-\d+)*|summary-\d+")
_WRITER_END = re.compile(r"-\d+-[0-9a-f]{6}$")
_RUNNING = re.compile(r"running-\d+")


@attrs.frozen(kw_only=True)
class Listed:
    path: Path
    # "unreadable" is a newer format, or damage. Whose files those are is then unknown.
    state: Literal["running", "ended", "incomplete", "unreadable"]
    started_unix_s: float
    written_unix_s: float
    bytes: int
    exit_code: int | None = None
    command: str | None = None


def recordings_in(root: Path) -> list[Listed]:
    """Oldest first. Links are not followed."""
    try:
        if (root / RUN_FILE).exists():
            raise StormlogError(f"{root} is a recording. Name the folder that holds it.")
        marked = [path for path in _folders(root) if os.path.isfile(path / RUN_FILE)]
    except OSError as error:
        raise StormlogError(f"Cannot read {root}: {error.strerror}.") from None
    found = []
    for path in marked:
        with suppress(FileNotFoundError):
            found.append(_listed(path))
    return sorted(found, key=lambda listed: (listed.started_unix_s, listed.path))


def latest_in(root: Path) -> Path | None:
    """The recording that started last."""
    listing = recordings_in(root) if root.exists() else []
    readable = [listed for listed in listing if listed.state != "unreadable"] or listing
    return readable[-1].path if readable else None


def _folders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]


def _writers(path: Path, header: Header) -> Iterator[tuple[Path, Manifest]]:
    for folder in _folders(path):
        if files.is_writer_name(folder.name) and files.is_plain(folder / MANIFEST_FILE):
            with suppress(FileNotFoundError, ValueError):
                manifest = read_header(folder / MANIFEST_FILE, Manifest)
                # Under another name it is somebody's copy.
                is_original = re.search(rf"-{manifest.pid}-[0-9a-f]{{6}}$|^\w+-\d+$", folder.name)
                if manifest.launch_name == header.launch_name and is_original:
                    yield folder, manifest


def _listed(path: Path) -> Listed:
    marked_s = (path / RUN_FILE).lstat().st_mtime
    listed = Listed(
        path=path, state="unreadable", started_unix_s=marked_s, written_unix_s=marked_s, bytes=0
    )
    with suppress(OSError, ValueError, StormlogError):
        if files.is_plain(path / RUN_FILE):
            return _described(listed, read_header(path / RUN_FILE, Header))
    return listed


def _described(listed: Listed, header: Header) -> Listed:
    manifests, written_s, codes = [], [], []
    total, is_running = files.disk_bytes(listed.path / RUN_FILE), False
    for folder, manifest in _writers(listed.path, header):
        manifests.append(manifest)
        try:
            plain = list(filter(files.is_plain, folder.iterdir()))
            total += sum(map(files.disk_bytes, plain))
            written_s.append(max(path.stat().st_mtime for path in plain))
            latest = [path for path in segments.current(folder, EVENTS)[-2:] if path in plain]
            last = {fields["kind"]: fields for fields in segments.events(latest)}
        except FileNotFoundError:  # it is being rolled up
            is_running = True
            continue
        if Ended.kind in last:
            codes.append(last[Ended.kind].get("exit_code"))
        is_running |= Closed.kind not in last and may_be_writing(manifest, written_s[-1])
    first = min(manifests, key=lambda manifest: manifest.order, default=None)
    # With no writer yet, the job is starting or never did.
    is_running |= not first and is_recent(listed.written_unix_s, SILENCE_TO_DELETE_S)
    known = [code for code in codes if isinstance(code, int)]
    return attrs.evolve(
        listed,
        state="running" if is_running else "ended" if codes else "incomplete",
        started_unix_s=first.started_unix_s if first else listed.started_unix_s,
        written_unix_s=max(written_s, default=listed.written_unix_s),
        bytes=total,
        exit_code=None if is_running else max(known, key=abs, default=None),
        command=first.command if first else None,
    )


def chosen(
    listing: list[Listed], *, keep: int | None, older_than_s: float | None, most_bytes: int | None
) -> list[Listed]:
    """Those that any of the limits rules out. Running ones count, but are never chosen."""
    readable = [listed for listed in listing if listed.state != "unreadable"]
    unwanted, total = [], sum(listed.bytes for listed in readable)
    for index, listed in enumerate(readable):
        if listed.state != "running" and (
            (keep is not None and index < len(readable) - keep)
            or (older_than_s is not None and time.time() - listed.written_unix_s > older_than_s)
            or (most_bytes is not None and total > most_bytes)
        ):
            unwanted.append(listed)
            total -= listed.bytes
    return unwanted


def remove(path: Path) -> None:
    """File by file, and the header last, so that a removal that fails can be tried again."""
    for folder, _ in list(_writers(path, read_header(path / RUN_FILE, Header))):
        files.remove_writer(folder)
    for folder in filter(_is_unwritten, _folders(path)):
        files.remove_writer(folder)
    if (members := path / MEMBERS_FOLDER) in _folders(path):
        running = [folder for folder in _folders(members) if _RUNNING.fullmatch(folder.name)]
        for folder in (*running, members):
            files.remove_files(seat for seat in folder.iterdir() if _SEAT.fullmatch(seat.name))
            files.remove_if_empty(folder)
    if (notes := path / NOTES_FOLDER) in _folders(path):
        files.remove_files(note for note in notes.iterdir() if NOTE.fullmatch(note.name))
        files.remove_if_empty(notes)
    names = (FORECAST_FILE, RETRIES_FILE, NO_RECORDER_FILE, RUN_FILE)
    files.remove_files(path / name for name in names)
    files.remove_if_empty(path)


def _is_unwritten(folder: Path) -> bool:
    """Whether it is of a process that was killed, or met a full disk, before its first byte."""
    return (
        files.is_writer_name(folder.name)
        and bool(_WRITER_END.search(folder.name))
        and all(
            file.name == MANIFEST_FILE and not file.lstat().st_size for file in folder.iterdir()
        )
    )
