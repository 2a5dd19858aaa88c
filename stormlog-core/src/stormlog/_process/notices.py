"""The few lines that Stormlog says while a job runs."""

from contextlib import suppress
from pathlib import Path

from stormlog._base.text import printable
from stormlog._process.originals import os


def notice(message: str) -> None:
    # Not sys.stderr: the job may have replaced it, or be holding its lock.
    with suppress(OSError):
        os.write(2, f"Stormlog: {printable(message)}\n".encode())


def notice_once(marker: Path, message: str) -> None:
    """Of all the processes of a run, only the first to create `marker` speaks."""
    try:
        marker.touch(exist_ok=False)
    except OSError:
        return
    notice(message)


def recording_stopped(error: OSError, run_id: str) -> None:
    """Of the writers that share `run_id`, only the first to fail on this host says so."""
    if _is_first(f"stormlog-{run_id}-warned"):
        notice(f"recording stopped ({error.strerror or error}). The job goes on.")


def _is_first(marker: str) -> bool:
    # The recording's folder is of no use by now, but an empty file still fits somewhere.
    for folder in (os.environ.get("TMPDIR", "/tmp"), "/dev/shm"):
        try:
            os.close(os.open(os.path.join(folder, marker), os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return False
        except OSError:
            continue
        break
    return True
