"""`stormlog run` puts this folder on PYTHONPATH, so each Python of the job runs this file first.

That may be any Python, with or without Stormlog, so the syntax here is the oldest there is.
It imports nothing that the job may have a file for.
"""

import os
import sys


def _start_recorder():
    # type: () -> None
    import gc

    # Look before importing: this Python may have Stormlog 0.4, which has no recorder.
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec("stormlog", None) for finder in finders)), None)
    folders = (spec and spec.submodule_search_locations) or ()
    if not any(os.path.isdir(os.path.join(folder, "_capture")) for folder in folders):
        return

    # Imports make many objects and no garbage, so to collect meanwhile would only delay the job.
    collects = gc.isenabled()
    gc.disable()
    try:
        from stormlog._isolation import own_imports

        with own_imports():
            from stormlog._capture.bootstrap import start

            start()
    finally:
        if collects:
            gc.enable()


def _leave_reason(error):
    # type: (Exception) -> None
    """For the watcher to record, since nothing of Stormlog's may work in this Python."""
    try:
        from _json import scanstring  # `json` may be the job's, and imports much that may be

        folder = scanstring(os.environ["_STORMLOG_RUN"].partition('"folder": "')[2], 0)[0]
        with open(os.path.join(folder, "no-recorder.txt"), "wb") as file:
            file.write((type(error).__name__ + ": " + str(error)).encode("utf-8", "replace"))
    except Exception:  # noqa: BLE001 - the summary still says that there was no recorder
        pass


def _boot():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        if sys.version_info >= (3, 10) and "_STORMLOG_RUN" in os.environ:
            try:
                _start_recorder()
                # It had only inherited the variable from another job.
                if "_STORMLOG_RUN" not in os.environ:
                    from stormlog._capture.boot.autostart import restart

                    restart()
            except Exception as error:  # noqa: BLE001 - the job runs without a recorder
                _leave_reason(error)


_boot()
