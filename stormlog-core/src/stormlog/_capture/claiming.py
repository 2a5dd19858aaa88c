"""Get a folder to record in, without letting a stalled file system keep the job from starting."""

import os
from pathlib import Path

from stormlog._process.notices import notice
from stormlog._process.threads import within
from stormlog._storage.rendezvous.folder import DEFAULT_ROOT, RunFolder, claim, spare_folder
from stormlog._storage.rendezvous.launch import Launch

# Thousands of ranks may be queueing for one metadata server.
TIMEOUT_S = 30.0


def claim_in_time(
    path: str | os.PathLike[str] | None,
    job_name: str,
    launch: Launch | None,
    root: str = DEFAULT_ROOT,
) -> RunFolder:
    def wanted() -> RunFolder:
        return claim(path, job_name, launch, root=Path(root))

    try:
        return within(TIMEOUT_S, wanted)
    except RuntimeError:  # no thread to spare
        return wanted()
    except TimeoutError:
        folder = claim(spare_folder(), job_name)
        notice(f"{path or root} does not answer, so this run is recorded in {folder.path}.")
        return folder
