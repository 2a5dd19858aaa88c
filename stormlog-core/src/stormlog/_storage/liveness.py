"""Tell a writer that is still at work from one that was killed.

On this host its process can be looked up. Of any other, we know only when it last wrote. How long
a silence counts as its end depends on what a wrong answer would cost.
"""

import time
from contextlib import suppress
from functools import cache

from stormlog._model.format import Manifest
from stormlog._model.recording import Recording, Source
from stormlog._process.host.identity import birth_of, boot_id, host_name

# A live writer adds a row about every second.
SILENCE_TO_REPORT_S = 3.0
# Another host's writes can take this long to show.
SILENCE_TO_STOP_FOLLOWING_S = 30.0
SILENCE_TO_START_ANEW_S = 300.0
SILENCE_TO_DELETE_S = 900.0


def is_recent(written_unix_s: float, silence_s: float) -> bool:
    return time.time() - written_unix_s < silence_s


def is_writing(
    recording: Recording, source: Source, silence_s: float = SILENCE_TO_REPORT_S
) -> bool:
    written_unix_s = recording.started_unix_s + source.end_s
    return not source.closed and _is_alive(source.manifest, written_unix_s, silence_s)


def may_be_writing(manifest: Manifest, written_unix_s: float) -> bool:
    """For deleting. A writer on this host may be in a container, where it has another id."""
    return (
        is_recent(written_unix_s, SILENCE_TO_REPORT_S + manifest.interval_s)
        or _is_alive(manifest, written_unix_s, SILENCE_TO_DELETE_S)
        or bool(_is_here(manifest) and manifest.birth and manifest.birth in _live_births())
    )


def _is_here(manifest: Manifest) -> bool:
    return (manifest.host, manifest.boot_id) == (host_name(), boot_id())


def _is_alive(manifest: Manifest, written_unix_s: float, silence_s: float) -> bool:
    import psutil  # not at the top: a job's processes load this module, and never get here

    if not _is_here(manifest):
        return is_recent(written_unix_s, silence_s + manifest.interval_s)
    with suppress(psutil.Error):
        process = psutil.Process(manifest.pid)
        # A later process may have been given the same id. Some sandboxes give all a birth of 0.
        if manifest.birth:
            is_same = birth_of(manifest.pid) == manifest.birth
        else:
            last_seen_s = max(manifest.started_unix_s, written_unix_s)
            is_same = process.create_time() < last_seen_s + SILENCE_TO_REPORT_S
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


@cache
def _live_births() -> set[int | None]:
    """Unlike its id, a process's birth is the same inside its container and outside."""
    import psutil

    processes = psutil.process_iter(["status"])
    return {birth_of(p.pid) for p in processes if p.info["status"] != psutil.STATUS_ZOMBIE}
