"""Run a script under an estimator, and leave the outcome in the scratch folder."""

import ctypes
import faulthandler
import pickle
import re
import runpy
import signal
import site
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

import attrs

from stormlog._base.errors import StormlogError
from stormlog._cli.dry_run.files import Files
from stormlog._cli.dry_run.imports import refuse_others
from stormlog._cli.dry_run.landlock import write_only_in
from stormlog._cli.dry_run.native import redirect_native_code
from stormlog._cli.dry_run.overlay import Overlay
from stormlog._cli.dry_run.services import Services
from stormlog._model.estimate import Estimate
from stormlog._model.estimator import Estimator
from stormlog._plugins.discovery import discover
from stormlog._process.libc import libc
from stormlog._process.originals import open, os

OUTCOME, CRASH = "outcome", "crash"
_DIE_WITH_PARENT = 1
_OF_THE_HUB = re.compile(r"[a-z]+s--.+|\..+|blobs|tmp\w{8}|version\w*\.txt|CACHEDIR\.TAG")


def main() -> NoReturn:
    scratch, device, *job = sys.argv[1:]
    if sys.platform == "linux":
        libc().prctl(_DIE_WITH_PARENT, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.enable(os.open(os.path.join(scratch, CRASH), os.O_CREAT | os.O_WRONLY), False)
    _make_temporaries_in(scratch)
    free, services, pid = [scratch, *_download_caches(scratch)], Services(), os.getpid()
    overlay = Overlay(os.path.join(scratch, "changes"), free)
    Files(overlay).install()
    redirect_native_code(overlay)

    def run() -> None:
        # Only now, since the estimator has had to ask the GPU's driver, which opens its own files.
        # Python keeps its compiled modules beside the installed ones.
        installed = (
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
            *site.getsitepackages(),
        )
        services.install(is_confined=write_only_in([*free, *installed, "/dev", "/proc"]))
        _run(job)

    def finish(outcome: Estimate | StormlogError) -> NoReturn:
        """Nothing unwinds, so none of the script's handlers gets to run."""
        if isinstance(outcome, Estimate):
            outcome = attrs.evolve(outcome, notes=[*outcome.notes, *services.notes()])
        else:
            outcome = StormlogError("\n".join([str(outcome), *services.notes()]))
        if os.getpid() == pid:
            with open(os.path.join(scratch, OUTCOME), "wb") as file:
                pickle.dump(outcome, file)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(0)

    found = [e for plugin in discover() for e in plugin.gather("stormlog_estimators", Estimator)]
    chosen = next((each for each in found if each.estimate_script), None)
    if not (chosen and chosen.estimate_script):
        finish(StormlogError("No plugin can estimate a script. See `stormlog plugins`."))
    refuse_others(chosen, found, finish)
    # Which code is the user's depends on these.
    sys.orig_argv, sys.argv = [sys.executable, *job], job[job[0] == "-m" :]
    if sys.path[0] == "":
        del sys.path[0]
    try:
        chosen.estimate_script(run, device or None, finish)
    except StormlogError as error:
        finish(error)


def _make_temporaries_in(scratch: str) -> None:
    """Native code can use them there. TMPDIR stays, since a job's data may lie in it."""
    usual, choose = tempfile.gettempdir(), tempfile._sanitize_params  # type: ignore[attr-defined]

    def choose_scratch(prefix: Any, suffix: Any, folder: Any) -> Any:
        prefix, suffix, folder, kind = choose(prefix, suffix, folder)
        return prefix, suffix, scratch if folder == usual else folder, kind

    tempfile._sanitize_params = choose_scratch  # type: ignore[attr-defined]


def _download_caches(scratch: str) -> list[str]:
    """Those that exist. Not all of ~/.cache, where some scripts keep their checkpoints."""

    def folder(variable: str, default: Path) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or default))

    cache = folder("XDG_CACHE_HOME", Path("~/.cache"))
    hugging_face = folder("HF_HOME", cache / "huggingface")
    # Python cannot import from the overlay.
    if not (modules := folder("HF_MODULES_CACHE", hugging_face / "modules")).is_dir():
        os.environ["HF_MODULES_CACHE"] = os.path.join(scratch, "modules")
    caches = [modules, folder("TORCH_HOME", cache / "torch") / "hub"]
    # The variable may name a folder that the user also works in.
    hub = folder("HF_HUB_CACHE", hugging_face / "hub")
    with suppress(OSError):
        caches += [hub] * all(map(_OF_THE_HUB.fullmatch, os.listdir(hub)))
    return [os.path.realpath(each) for each in caches if each.is_dir()]


def _run(job: list[str]) -> None:
    """As Python would, given these arguments."""
    is_module, path = job[0] == "-m", os.path.abspath(job[0])
    is_file = not is_module and os.path.isfile(path)
    if not getattr(sys.flags, "safe_path", False):
        beside = os.path.dirname(os.path.realpath(path)) if is_file else path
        sys.path.insert(0, os.getcwd() if is_module else beside)
    if not is_file:
        runpy._run_module_as_main(job[1] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    loader, names = SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.get_code("__main__") or "", names)
