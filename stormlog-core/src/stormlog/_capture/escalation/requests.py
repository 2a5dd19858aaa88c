"""How `stormlog inspect PID` reaches a recorder: through a private folder that the recorder polls.

A signal would reach the job's handlers, and a socket is a descriptor that the job may close.
"""

import json
import stat
from contextlib import suppress
from pathlib import Path

from stormlog._model.format import converter
from stormlog._model.looks import Answer, Question
from stormlog._process.originals import os
from stormlog._storage.write.atomic import write_atomically
from stormlog._storage.write.secrets import hide_secrets

# Not TMPDIR, which a scheduler sets differently for the job and for a shell beside it.
_ROOT = "/tmp" if os.name == "posix" else os.environ.get("TEMP", ".")
_QUESTION = "question.json"


def _folder(pid: int) -> str:
    return f"{_ROOT}/stormlog-inspect-{pid}"


def _remove(folder: Path) -> None:
    import shutil  # only the command needs it, and not the job

    shutil.rmtree(folder, ignore_errors=True)


class Request:
    def __init__(self, pid: int) -> None:
        self.folder = Path(_folder(pid))
        self._accepted, self._answer = self.folder / "accepted", self.folder / "answer.json"

    def open(self, owner: int | None, question: Question | None = None) -> None:
        import tempfile  # only the command needs it, and not the job

        self.close()
        # It gets its name last, so that the job never finds it without the question.
        draft = Path(tempfile.mkdtemp(prefix=f"{self.folder.name}-", dir=_ROOT))
        try:
            (draft / _QUESTION).write_text(
                json.dumps(converter.unstructure(question or Question()))
            )
            if owner is not None and owner != os.getuid():
                for path in (draft / _QUESTION, draft):
                    os.chown(path, owner, -1, follow_symlinks=False)
            draft.rename(self.folder)
        finally:
            _remove(draft)

    def close(self) -> None:
        _remove(self.folder)

    @property
    def is_accepted(self) -> bool:
        return self._accepted.exists()

    def accept(self) -> None:
        with suppress(OSError):
            self._accepted.touch()

    def question(self) -> Question:
        try:
            raw = json.loads((self.folder / _QUESTION).read_text())
        except OSError:  # the command has gone, or is of a release that asks only one thing
            return Question()
        return converter.structure(raw, Question)

    def answer(self, answer: Answer | str) -> None:
        """Give an answer, or the reason why there is none."""
        text = json.dumps(hide_secrets(converter.unstructure(answer)))
        # The command may have given up and gone.
        with suppress(OSError):
            write_atomically(self._answer, text.encode())

    def result(self) -> Answer | str | None:
        if not self._answer.exists():
            return None
        raw = json.loads(self._answer.read_text())
        return raw if isinstance(raw, str) else converter.structure(raw, Answer)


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
