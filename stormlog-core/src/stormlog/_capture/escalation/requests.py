"""How `stormlog inspect PID` reaches a recorder: through a private folder that the recorder polls.

A signal would reach the job's handlers, and a socket is a descriptor that the job may close.
"""

import json
import stat
from contextlib import suppress
from pathlib import Path

from stormlog._model.format import converter
from stormlog._model.observations import Census
from stormlog._process.originals import os
from stormlog._storage.write.atomic import write_atomically
from stormlog._storage.write.secrets import hide_secrets

# Not TMPDIR, which a scheduler sets differently for the job and for a shell beside it.
_ROOT = "/tmp" if os.name == "posix" else os.environ.get("TEMP", ".")


def _folder(pid: int) -> str:
    return f"{_ROOT}/stormlog-inspect-{pid}"


class Request:
    def __init__(self, pid: int) -> None:
        self.folder = Path(_folder(pid))
        self._accepted, self._answer = self.folder / "accepted", self.folder / "answer.json"

    def open(self, owner: int | None) -> None:
        self.close()
        self.folder.mkdir(mode=0o700)
        if owner is not None and owner != os.getuid():
            os.chown(self.folder, owner, -1, follow_symlinks=False)

    def close(self) -> None:
        import shutil  # only the command needs it, and not the job

        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def is_accepted(self) -> bool:
        return self._accepted.exists()

    def accept(self) -> None:
        with suppress(OSError):
            self._accepted.touch()

    def answer(self, census: Census | str) -> None:
        """Give a census, or the reason why there is none."""
        text = json.dumps(hide_secrets(converter.unstructure(census)))
        # The command may have given up and gone.
        with suppress(OSError):
            write_atomically(self._answer, text.encode())

    def result(self) -> Census | str | None:
        if not self._answer.exists():
            return None
        raw = json.loads(self._answer.read_text())
        return raw if isinstance(raw, str) else converter.structure(raw, Census)


def pending() -> Request | None:
    """A new request to this process, if its own user has made one."""
    try:
        status = os.lstat(_folder(os.getpid()))
    except OSError:
        return None
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    request = Request(os.getpid())
    return (
        request if stat.S_ISDIR(status.st_mode) and is_private and not request.is_accepted else None
    )
