"""Keep a job on fake tensors from emptying, replacing or removing files that were there before."""

import builtins
import contextlib
import io
import os
import stat
import time
from collections.abc import Iterator
from typing import Any

from stormlog.plugin import patched_for_thread


@contextlib.contextmanager
def files_spared() -> Iterator[None]:
    began_ns = time.time_ns()
    real_open, real_unlink, real_replace = io.open, os.unlink, os.replace

    def is_older(path: Any, dir_fd: int | None = None) -> bool:
        with contextlib.suppress(OSError, TypeError, ValueError):
            status = os.stat(os.fspath(path), dir_fd=dir_fd)
            return stat.S_ISREG(status.st_mode) and status.st_mtime_ns < began_ns
        return False

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = os.devnull if "w" in mode and is_older(file) else file
        return real_open(path, mode, *args, **kwargs)

    def unlink(path: Any, *, dir_fd: int | None = None) -> None:
        if not is_older(path, dir_fd):
            real_unlink(path, dir_fd=dir_fd)

    def replace(src: Any, dst: Any, **folders: Any) -> None:
        if is_older(dst, folders.get("dst_dir_fd")):
            unlink(src, dir_fd=folders.get("src_dir_fd"))
        elif not is_older(src, folders.get("src_dir_fd")):
            real_replace(src, dst, **folders)

    with (
        patched_for_thread(builtins, "open", open_),
        patched_for_thread(io, "open", open_),
        patched_for_thread(os, "remove", unlink),
        patched_for_thread(os, "unlink", unlink),
        patched_for_thread(os, "rename", replace),
        patched_for_thread(os, "replace", replace),
    ):
        yield
