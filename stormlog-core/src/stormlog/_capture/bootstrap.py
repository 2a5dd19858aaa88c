"""Start the recorder in a process of `stormlog run`'s job, before the job's first line."""

import json
import os
from pathlib import Path

import attrs

from stormlog._base import lazy
from stormlog._capture import api  # noqa: F401 - loaded now, before the job has threads
from stormlog._capture.inheritance import leave_if_foreign
from stormlog._capture.recorder import Recorder
from stormlog._frozen import frozen
from stormlog._plugins.discovery import search_places
from stormlog._storage.rendezvous.folder import RunFolder
from stormlog._storage.retention.cap import Cap
from stormlog._storage.write.identity import RUN_VARIABLE


def start() -> None:
    lazy.is_guest = True
    settings = json.loads(os.environ[RUN_VARIABLE])
    if leave_if_foreign(settings):
        return
    folder = RunFolder(Path(settings["folder"]), settings["run_id"])
    cap = Cap(**settings["cap"])
    recorder = Recorder(
        folder,
        interval_s=settings["interval_s"],
        cap=cap,
        disable=settings["disable"],
        is_watched=settings.get("is_watched", False),
        known_plugins=settings["plugins"] if settings.get("sees") == search_places() else None,
    )
    # A launcher has taken it to a host with no watcher, so it keeps its children to the disk cap.
    if recorder.writer.cap != cap:
        alone = {"cap": attrs.asdict(recorder.writer.cap), "is_watched": False}
        os.environ[RUN_VARIABLE] = json.dumps(settings | alone)
    else:
        frozen.watcher_pid = settings.get("watcher_pid")
        if figures := settings["figures_folder"]:
            from stormlog._sampling.prometheus.latest import Poster

            recorder.sampler.observers.append(Poster(recorder.sampler, figures))
    recorder.start()
    recorder.sampler.settle()
