"""The few lines that Stormlog says while a job runs."""

import os
from contextlib import suppress

from stormlog._text import printable


def notice(message: str) -> None:
    # Not sys.stderr: the job may have replaced it, or be holding its lock.
    with suppress(OSError):
        os.write(2, f"Stormlog: {printable(message)}\n".encode())


def recording_stopped(error: OSError) -> None:
    notice(f"recording stopped ({error.strerror or error}). The job goes on.")
