"""What a job runs first. It is sent as text, followed by a call of one of the `enter` functions.

The job's Python may have no Stormlog, or another one. Nothing here may print, or import a module
that the job may have a file for.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import _warnings
import atexit
import gc
import os
import sys
from _frozen_importlib import module_from_spec
from _frozen_importlib_external import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each file that an import reads costs a wait for the GIL, which a busy job would keep for 5 ms.
_SWITCH_S = 0.0002
_LONGEST_EXIT_DELAY_S = 10.0
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL}


class _ForkExcuse:
    """Python 3.12 warns of a fork while our thread runs. Once loaded, the recorder sees to that."""

    pattern = "This process .* is multi-threaded"

    def __init__(self) -> None:
        self._pid: int | None = os.getpid()
        self._filters = getattr(sys.modules.get("warnings"), "filters", _warnings.filters)
        self._filter = ("ignore", self, DeprecationWarning, None, 0)
        if sys.version_info >= (3, 12):
            self._filters.insert(0, self._filter)

    def match(self, text: str) -> bool:
        return f"(pid={self._pid}) is multi-threaded, use of fork" in text

    def end(self) -> None:
        # The job may have copied its filters, or emptied them.
        self._pid = None
        try:  # noqa: SIM105 - `contextlib` may not be loaded
            self._filters.remove(self._filter)
        except ValueError:
            pass


def enter_from_the_main_thread(settings: "dict[str, Any]") -> None:
    # The job may fork before the new thread first runs.
    excuse = _ForkExcuse()
    try:
        _thread.start_new_thread(enter, (settings, excuse))
    except RuntimeError:
        excuse.end()


def enter(settings: "dict[str, Any]", excuse: "_ForkExcuse | None" = None) -> None:
    """On a new thread."""
    excuse = excuse or _ForkExcuse()
    try:
        # A signal that landed here would not interrupt the job's blocking calls.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - _FAULTS)
        # The command may have given up, or been killed, long ago.
        is_wanted = all(map(os.path.exists, (settings["wanted"], f"/proc/{settings['command']}")))
        # A fork inherits what Python has been asked to run.
        if is_wanted and os.getpid() == settings["pid"]:
            _report(settings, "entered")
            _report(settings, "recording", str(_start(settings)))
    except BaseException as error:  # noqa: BLE001 - Python would print it on the job's stderr
        _report(settings, "failed", f"{type(error).__name__}: {error}")
    finally:
        excuse.end()


def _report(settings: "dict[str, Any]", state: str, text: str = "") -> None:
    try:
        path = f"{settings['markers']}.{state}"
        with open(f"{path}.new", "xb") as file:
            file.write(text.encode("utf-8", "replace"))
        os.rename(f"{path}.new", path)
    except Exception:  # noqa: BLE001 - the command has gone
        pass


def _start(settings: "dict[str, Any]") -> int:
    """Returns how many bytes Stormlog has added to the process."""
    if hasattr(_thread.start_new_thread, "__code__"):
        raise RuntimeError("gevent or eventlet has replaced its threads")
    # A collection would run the job's finalizers on this thread.
    collects, usual_s = gc.isenabled(), sys.getswitchinterval()
    loading = _thread.allocate_lock()

    def restore() -> None:
        if loading.locked():
            loading.release()
            if collects:
                gc.enable()
            if usual_s > 2 * _SWITCH_S > sys.getswitchinterval():
                # Python truncates to microseconds.
                sys.setswitchinterval(usual_s + 5e-7)

    def finish_first() -> None:
        """An interpreter that shuts down in the midst of our imports could wait for their locks."""
        settings["until_monotonic_s"] = 0
        if loading.acquire(timeout=_LONGEST_EXIT_DELAY_S):
            loading.release()

    loading.acquire()
    os.register_at_fork(after_in_child=restore)
    atexit.register(finish_first)
    try:
        gc.disable()
        sys.setswitchinterval(min(usual_s, _SWITCH_S))
        _load_stormlog(settings)
        from stormlog._capture.attach.guest import start

        return start(settings)
    finally:
        restore()


def _load_stormlog(settings: "dict[str, Any]") -> None:
    """From the command's files, with no change to `sys.path`."""
    if (stormlog := sys.modules.get("stormlog")) is None:
        spec: Any = spec_from_file_location("stormlog", settings["package_file"])
        stormlog = sys.modules["stormlog"] = module_from_spec(spec)
        try:
            spec.loader.exec_module(stormlog)
        except BaseException:
            del sys.modules["stormlog"]
            raise
        stormlog.__path__[:] = settings["package_folders"]
        stormlog._lazy.is_guest = True
    elif (version := getattr(stormlog, "__version__", None)) != settings["version"]:
        raise RuntimeError(f"it has imported Stormlog {version}, which is not this release")
    stormlog._isolation.borrowed_path[:] = settings["dependency_folders"]
