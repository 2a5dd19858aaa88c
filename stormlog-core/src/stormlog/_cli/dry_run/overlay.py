"""A view of the file system in which every change goes to a scratch folder.

The scratch folder mirrors the real paths. A removed entry has a marker in its place there, so all
of the state is on disk, and forked processes share it.
"""

import errno
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from stormlog._base.errors import StormlogError
from stormlog._process.originals import open, os

_REMOVED = ".stormlog-removed."
_MOST_LINKS = 40
_MOST_COPIED_BYTES = 2**28
# What these hold are no files, and their links lead to pipes and terminals.
_SPECIAL = ("/proc", "/sys", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr")


class Entry(NamedTuple):
    """What the script sees at a path. The modes are those of `lstat`, or 0 if nothing is there."""

    name: str
    copy: str
    real_mode: int
    copy_mode: int
    # Whether it may really be changed.
    is_free: bool = False

    @property
    def mode(self) -> int:
        return self.copy_mode or self.real_mode

    @property
    def place(self) -> str:
        """Where to read it. A folder that is in both places is mostly the real one."""
        is_real = self.real_mode and (not self.copy_mode or stat.S_ISDIR(self.copy_mode))
        return self.name if is_real or self.is_free else self.copy


class Overlay:
    def __init__(self, folder: str, free: Sequence[str]) -> None:
        """`free` are the real paths of the folders that are really written, `folder`'s included."""
        self._folder = folder
        self._free = tuple(os.path.join(each, "") for each in free)
        # By which a descriptor may stand for a folder.
        self.descriptors: dict[int, str] = {}

    def seen_as(self, path: str) -> str:
        """The script's name for a place, which may be in the scratch folder."""
        if not path.startswith(self._folder + os.sep):
            return path
        drive, _, rest = path[len(self._folder) + 1 :].partition(os.sep)
        return f"{drive[1:]}{':' if drive[1:] else ''}{os.sep}{rest}"

    def find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        """Walk the path as the kernel would, through the links of both places."""
        if not (text := os.fsdecode(path)):
            raise _error(errno.ENOENT, text)
        if not os.path.isabs(text):
            start = self.seen_as(os.getcwd()) if dir_fd is None else self._opened(dir_fd)
            text = os.path.join(start, text)
        walked: list[Entry] = []
        ahead, links = list(reversed(PurePath(text).parts)), 0
        while ahead:
            part = ahead.pop()
            if os.path.isabs(part):
                copy = os.path.join(self._folder, "_" + part.strip("/\\:"))
                walked = [
                    Entry(part[-1] if part == "//" else part, copy, stat.S_IFDIR, _mode(copy))
                ]
            elif part == os.pardir:
                del walked[max(1, len(walked) - 1) :]
            elif (entry := self._inside(walked[-1], part)).name in _SPECIAL:
                name = os.path.join(entry.name, *reversed(ahead))
                return Entry(name, name, _mode(name), 0, is_free=True)
            elif stat.S_ISLNK(entry.mode) and (follow or ahead):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, text)
                ahead += reversed(PurePath(os.readlink(entry.place)).parts)
            else:
                walked.append(entry)
        return walked[-1]

    def _opened(self, descriptor: int) -> str:
        return self.descriptors.get(descriptor) or os.readlink(f"/proc/self/fd/{descriptor}")

    def _inside(self, folder: Entry, part: str) -> Entry:
        name, copy = os.path.join(folder.name, part), os.path.join(folder.copy, part)
        if (name + os.sep).startswith(self._free):
            return Entry(name, name, _mode(name), 0, is_free=True)
        is_removed = folder.copy_mode and _mode(_marker(copy))
        real_mode = _mode(name) if folder.real_mode and not is_removed else 0
        if stat.S_ISCHR(real_mode):
            return Entry(name, name, real_mode, 0, is_free=True)
        return Entry(name, copy, real_mode, folder.copy_mode and _mode(copy))

    def names_in(self, folder: Entry) -> dict[str, str]:
        """Each name in a folder, and the real folder that has it."""
        if not (folder.copy_mode and stat.S_ISDIR(folder.mode)):
            return dict.fromkeys(os.listdir(folder.place), folder.place)
        names = dict.fromkeys(os.listdir(folder.name) if folder.real_mode else (), folder.name)
        changed = os.listdir(folder.copy)
        for name in changed:
            if name.startswith(_REMOVED):
                names.pop(name.removeprefix(_REMOVED), None)
        return names | {name: folder.copy for name in changed if not name.startswith(_REMOVED)}

    def to_replace(self, entry: Entry) -> str:
        """Where to write an entry from scratch."""
        if not (entry.is_free or entry.copy_mode):
            if not stat.S_ISDIR(self.find(os.path.dirname(entry.name)).mode):
                raise _error(errno.ENOENT, entry.name)
            _make_folders(entry.copy if stat.S_ISDIR(entry.mode) else os.path.dirname(entry.copy))
        return entry.copy

    def to_create(self, entry: Entry) -> str:
        if entry.mode:
            raise _error(errno.EEXIST, entry.name)
        return self.to_replace(entry)

    def to_change(self, entry: Entry, *, is_read: bool = True) -> str:
        """Where to write an entry that keeps its contents. A large one keeps only its size."""
        place = self.to_replace(entry)
        if entry.is_free or entry.copy_mode:
            return place
        if stat.S_ISLNK(entry.mode):
            os.symlink(os.readlink(entry.name), place)
        elif stat.S_ISREG(entry.mode):
            status = os.stat(entry.name)
            is_large = status.st_size > _MOST_COPIED_BYTES
            if is_large and is_read:
                raise StormlogError(
                    f"{entry.name} is opened for both reading and writing, and is too large to"
                    " work on a copy. Open it only for reading."
                )
            with open(entry.name, "rb") as real, open(place, "wb") as copy:
                if is_large:
                    copy.truncate(status.st_size)
                else:
                    shutil.copyfileobj(real, copy)
            os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
        return place

    def remove(self, entry: Entry, *, is_folder: bool) -> None:
        if entry.is_free:
            return os.rmdir(entry.name) if is_folder else os.unlink(entry.name)
        if not entry.mode:
            raise _error(errno.ENOENT, entry.name)
        if stat.S_ISDIR(entry.mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, entry.name)
        if is_folder and self.names_in(entry):
            raise _error(errno.ENOTEMPTY, entry.name)
        if entry.real_mode:
            _make_folders(os.path.dirname(entry.copy))
            open(_marker(entry.copy), "wb").close()
        if entry.copy_mode and is_folder:
            for marker in os.listdir(entry.copy):
                os.unlink(os.path.join(entry.copy, marker))
            os.rmdir(entry.copy)
        elif entry.copy_mode:
            os.unlink(entry.copy)
        return None

    def move(self, source: Entry, target: Entry) -> None:
        if not source.mode:
            raise _error(errno.ENOENT, source.name)
        if source.name == target.name:
            return
        if target.name.startswith(source.name + os.sep):
            raise _error(errno.EINVAL, source.name)
        is_folder = stat.S_ISDIR(source.mode)
        if target.mode and not target.is_free:
            self.remove(target, is_folder=is_folder)
        place = self.to_replace(self.find(target.name, follow=False))
        if is_folder and not source.is_free:
            _make_folders(place)
            for name in self.names_in(source):
                inner = (os.path.join(each.name, name) for each in (source, target))
                self.move(*(self.find(path, follow=False) for path in inner))
        else:
            os.replace(self.to_change(source, is_read=False), place)
        if (left := self.find(source.name, follow=False)).mode:
            self.remove(left, is_folder=is_folder)


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


def _marker(copy: str) -> str:
    folder, name = os.path.split(copy)
    return os.path.join(folder, _REMOVED + name)


def _make_folders(path: str) -> None:
    # `os.makedirs` would call the functions that the script is given.
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
