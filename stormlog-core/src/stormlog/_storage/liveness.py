"""Tell a writer that is still at work from one that was killed."""

import time

import psutil

from stormlog._model.recording import Recording, Source
from stormlog._storage.write.identity import boot_id, host_name

# A live writer adds a row about every second.
_SILENT_S = 3.0


def is_writing(recording: Recording, source: Source) -> bool:
    if source.closed:
        return False
    manifest = source.manifest
    if (manifest.host, manifest.boot_id) != (host_name(), boot_id()):
        silent_s = time.time() - recording.started_unix_s - source.end_s
        return silent_s < _SILENT_S + manifest.interval_s
    try:
        process = psutil.Process(manifest.pid)
        # A later process may have been given the same id.
        same = process.create_time() <= manifest.started_unix_s + _SILENT_S
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
