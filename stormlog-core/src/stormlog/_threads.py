"""Threads that the job does not notice.

They bypass `threading`, so a job that counts, joins or traces its threads does not find them.
"""

import os
import signal
import sys
import time
from _thread import TIMEOUT_MAX, allocate_lock, get_ident, start_new_thread
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

own_threads: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=own_threads.clear)


class Flag:
    """A one-shot signal. Unlike `threading.Event`, gevent's patching cannot reach it."""

    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._lock.acquire()
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        try:  # noqa: SIM105 - `suppress` needs memory, and there may be none
            self._lock.release()
        except (RuntimeError, MemoryError):
            pass

    def wait(self, timeout_s: float) -> bool:
        if not self.is_set and self._lock.acquire(timeout=min(max(timeout_s, 0), TIMEOUT_MAX)):
            self.set()
        return self.is_set


def spawn(work: Callable[[], object], failed: Callable[[BaseException], object]) -> Flag:
    """Run `work` in the background, and return a flag that is set when it has ended."""
    ended = Flag()

    def run() -> None:
        try:
            own_threads.add(get_ident())
            if sys.platform != "win32":
                # A signal that landed here would not interrupt the job's blocking calls.
                faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
            work()
        except BaseException as error:  # noqa: BLE001 - Python would print it on the job's stderr
            try:  # noqa: SIM105 - `suppress` needs memory, and there may be none
                failed(error)
            except Exception:  # noqa: BLE001
                pass
        finally:
            try:
                own_threads.discard(get_ident())
            except MemoryError:
                own_threads.clear()
            ended.set()

    start_new_thread(run, ())
    return ended


def despite_exhaustion(work: Callable[[], object]) -> Callable[[], None]:
    """Start `work` over if memory runs out. What happens next is what the recording is for."""

    def persist() -> None:
        while True:
            try:
                work()
            except MemoryError:
                time.sleep(0.05)
            else:
                return

    return persist


def within(timeout_s: float, work: Callable[[], T]) -> T:
    """Return `work()`, or abandon it and raise TimeoutError. It cannot exit the process."""
    results: list[T] = []
    errors: list[BaseException] = []
    if not spawn(lambda: results.append(work()), errors.append).wait(timeout_s):
        raise TimeoutError(f"no answer within {timeout_s:g} s")
    if not errors:
        return results[0]
    if isinstance(errors[0], Exception):
        raise errors[0]
    raise RuntimeError(f"it raised {errors[0]!r}")
