"""Send Python's file functions through the overlay, and refuse the changes that go around it."""

import contextlib
import errno
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from stormlog._cli.dry_run.overlay import Entry, Overlay
from stormlog._process.originals import open, os

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_OWN = (
    *("getcwd", "link", "listdir", "lstat", "mkdir", "open", "readlink", "rename", "rmdir"),
    *("scandir", "symlink", "truncate", "unlink", "utime"),
)
_READERS = ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr")
# Nothing that a script reads back depends on these.
_IGNORED = ("chmod", "chown", "lchown", "chflags", "setxattr", "removexattr")
# Python's audit events, and which of their arguments are the paths that they change.
_CHANGES = {
    **dict.fromkeys(("open", "os.chmod", "os.chown", "os.mkdir", "os.remove"), (0,)),
    **dict.fromkeys(("os.rmdir", "os.truncate", "os.utime"), (0,)),
    "os.link": (0, 1),
    "os.rename": (0, 1),
    "os.symlink": (1,),
}


class Files:
    """Each method takes the place of the function of its name."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._find = overlay, overlay.find
        self._opening = threading.local()

    def install(self) -> None:
        """For good: the process ends with the script."""
        functions: dict[str, Callable[..., Any]] = {
            **{name: getattr(self, name) for name in _OWN},
            **{name: functools.partial(self._read, name) for name in _READERS},
            **dict.fromkeys(_IGNORED, functools.partial(lambda *_, **__: None)),
            "remove": self.unlink,
            "replace": self.rename,
        }
        replacements: dict[int, Callable[..., Any]] = {id(open): self.open_file}
        for name, function in functions.items():
            if original := getattr(os, name, None):
                replacements[id(original)] = function
                for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    if original in able:
                        able.add(function)
        _replace_everywhere(replacements)
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGES:
            return
        if event == "open" and (not args[2] & _WRITES or vars(self._opening).pop("file", None)):
            return
        for path in (args[index] for index in _CHANGES[event]):
            if isinstance(path, int) or "__pycache__" in os.fsdecode(path):
                continue
            if not self._find(path, follow=event in ("open", "os.truncate")).is_free:
                raise OSError(errno.EACCES, "An estimate changes no files", path)

    def open_file(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if len(args) < 6 and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self.open(path, flags, 0o666)
        # Python announces the script's path, though the opener chooses another.
        self._opening.file = True
        try:
            return open(file, mode, *args, **kwargs)
        finally:
            self._opening.file = False

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        entry = self._find(path, dir_fd, follow=not flags & getattr(os, "O_NOFOLLOW", 0))
        if not flags & _WRITES or not (entry.mode or flags & os.O_CREAT):
            place = entry.place
        elif flags & os.O_EXCL and flags & os.O_CREAT:
            place = self._overlay.to_create(entry)
        elif flags & os.O_TRUNC:
            place, flags = self._overlay.to_replace(entry), flags | os.O_CREAT
        else:
            is_read = bool(flags & os.O_RDWR and not flags & os.O_APPEND)
            place = self._overlay.to_change(entry, is_read=is_read)
        with _named(path):
            descriptor = os.open(place, flags, mode)
        self._overlay.descriptors[descriptor] = entry.name
        return descriptor

    def _read(self, name: str, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> Any:
        if isinstance(path, int):
            return getattr(os, name)(path, *args, **options)
        if name == "access" and not os.fspath(path):
            return False
        entry = self._find(path, dir_fd, follow=options.get("follow_symlinks", True))
        with _named(path):
            return getattr(os, name)(entry.place, *args, **options)

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return self._read("stat", path, dir_fd=dir_fd, follow_symlinks=False)

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return _like(path, os.readlink(self._find(path, dir_fd, follow=False).place))

    def getcwd(self) -> str:
        return self._overlay.seen_as(os.getcwd())

    def _folder(self, path: Any) -> Entry:
        return self._find(os.curdir, path) if isinstance(path, int) else self._find(path)

    def listdir(self, path: Any = None) -> list[Any]:
        with _named(path := os.curdir if path is None else path):
            return [_like(path, name) for name in self._overlay.names_in(self._folder(path))]

    def scandir(self, path: Any = None) -> Any:
        folder = self._folder(path := os.curdir if path is None else path)
        if not folder.copy_mode and folder.real_mode and self._is_same(path, folder):
            return os.scandir(path)
        with _named(path):
            names = self._overlay.names_in(folder)
        return _Listing(
            _Listed(entry, path)
            for place in set(names.values())
            for entry in list(os.scandir(place))
            if names.get(entry.name) == place
        )

    def _is_same(self, path: Any, folder: Entry) -> bool:
        try:
            return os.path.samestat(os.stat(path), os.stat(folder.name))
        except OSError:
            return False

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        os.mkdir(self._overlay.to_create(self._find(path, dir_fd, follow=False)), mode)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._find(path, dir_fd, follow=False), is_folder=True)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._find(path, dir_fd, follow=False), is_folder=False)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source = self._find(src, src_dir_fd, follow=False)
        self._overlay.move(source, self._find(dst, dst_dir_fd, follow=False))

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None
    ) -> None:
        place = self._overlay.to_create(self._find(dst, dir_fd, follow=False))
        os.symlink(src, place, target_is_directory)

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any
    ) -> None:
        source = self._overlay.to_change(self._find(src, src_dir_fd), is_read=False)
        os.link(source, self._overlay.to_create(self._find(dst, dst_dir_fd, follow=False)))

    def truncate(self, path: Any, length: int) -> None:
        os.truncate(self._changed(path), length)

    def utime(self, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> None:
        os.utime(self._changed(path, dir_fd), *args, **options)

    def _changed(self, path: Any, dir_fd: int | None = None) -> Any:
        if isinstance(path, int):
            return path
        return self._overlay.to_change(self._find(path, dir_fd), is_read=False)


def _replace_everywhere(replacements: dict[int, Callable[..., Any]]) -> None:
    """Many standard modules and their classes keep the function that they found at import."""
    for module in gc.get_objects():
        name = module.__name__ if type(module) is ModuleType else ""
        if name.partition(".")[0] not in sys.stdlib_module_names or name in ("posix", "nt", "_io"):
            continue
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        for owner in (module, *classes):
            for key, value in list(vars(owner).items()):
                held = value.__func__ if type(value) is staticmethod else value
                if function := replacements.get(id(held)):
                    setattr(owner, key, function if owner is module else staticmethod(function))


class _Listed:
    """An `os.DirEntry` of either place, under the script's path."""

    def __init__(self, entry: Any, folder: Any) -> None:
        self._entry, self.name = entry, _like(folder, entry.name)
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Listing(contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: Iterator[_Listed]) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _like(path: Any, name: str) -> Any:
    return os.fsencode(name) if isinstance(path, bytes) else name


@contextlib.contextmanager
def _named(path: Any) -> Iterator[None]:
    """An error names the script's path, and not the scratch folder's."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        raise
