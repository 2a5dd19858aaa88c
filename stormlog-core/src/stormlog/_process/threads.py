"""Threads that the job does not notice.

They bypass `threading`, so a job that counts, joins or traces its threads does not find them.
"""

import atexit
import mmap
import signal
import sys
import weakref
from _thread import TIMEOUT_MAX, RLock, allocate_lock, get_ident, get_native_id, start_new_thread
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stormlog._process import garbage
from stormlog._process.interpreter import untraced, untraced_from_the_start
from stormlog._process.originals import os, time

T = TypeVar("T")

_ROOM_BYTES = 16 * 2**20
_START_POLLS, _START_POLL_S = 2000, 0.001

# With the room that each needs, to make containers without starting a garbage collection.
own_threads: dict[int, int] = {}
# The system lists a thread before it knows its own id, and for a moment after it has ended.
_starting: set["Flag"] = set()
_is_exiting = [False]
_system_ids: set[int] = set()
_ended_system_ids: deque[int] = deque(maxlen=64)
# What each of our threads does first when it wakes. None of it may wait.
on_waking: set[Callable[[], object]] = set()
_locks: set["weakref.ref[RLock]"] = set()


def fork_safe_lock() -> RLock:
    """One that is free in a fork if another thread held it, as that thread is not there."""
    lock = RLock()
    # Unlike a WeakSet's, this callback runs no Python code, in which a Ctrl+C could be lost.
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _free_locks() -> None:
    for lock in filter(None, [reference() for reference in list(_locks)]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


def _forget_threads() -> None:
    garbage.forget_threads()
    _free_locks()
    _abandon_imports()
    for known in (own_threads, _starting, _system_ids, _ended_system_ids, on_waking):
        known.clear()


def _abandon_imports() -> None:
    """In a fork, a module that one of our threads was importing would stay locked for ever."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) in own_threads.keys() - {get_ident()}:
            del locks[name]
            sys.modules.pop(name, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def has_own_threads() -> bool:
    return bool(_starting or _system_ids or _ended_system_ids)


def is_own_starting() -> bool:
    return bool(_starting)


def own_system_ids() -> set[int]:
    return _system_ids.union(_ended_system_ids)


def count_caller_as_own() -> None:
    """For a thread of ours that `spawn` did not start, and that is about to end."""
    _ended_system_ids.append(get_native_id())


def last_own_to_end() -> int | None:
    """The system's id of that thread."""
    return _ended_system_ids[-1] if _ended_system_ids else None


@atexit.register
def _before_exit() -> None:
    """Up to Python 3.11.5, a thread that starts only as the interpreter shuts down crashes it."""
    _is_exiting[0] = True
    for _ in range(_START_POLLS):
        if not _starting:
            return
        time.sleep(_START_POLL_S)


def job_has_threads() -> bool:
    """Whether there is any thread besides the caller's and ours."""
    try:
        listed = set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        threading = sys.modules.get("threading")
        return threading is not None and threading.active_count() > 1
    starting = len(_starting)
    return len(listed - own_system_ids()) > 1 + starting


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
        if self.is_set:
            return True
        timeout_s, room = min(max(timeout_s, 0), TIMEOUT_MAX), own_threads.get(get_ident())
        # Made beforehand, since a call's arguments are a container too.
        acquire, arguments = self._lock.acquire, (True, timeout_s)
        if room:
            garbage.resume()
        is_released = acquire(*arguments)
        if room:
            garbage.postpone(room)
            if on_waking:
                _wake()
        if is_released:
            self.set()
        return self.is_set

    def wait_awake(self, timeout_s: float) -> bool:
        """Ctrl+Z stops the awaited thread too, and must not use up all of its time."""
        return any(self.wait(timeout_s / 4) for _ in range(4))


def _wake() -> None:
    try:
        for call in on_waking.copy():
            call()
    except Exception:  # noqa: BLE001 - such as a MemoryError, and the thread has its own work to do
        pass


def with_room(work: Callable[[], T]) -> T:
    """For work that makes many containers, and on our threads must not start a collection."""
    if not (usual := own_threads.get(get_ident())):
        return work()
    garbage.postpone(garbage.MANY)
    try:
        return work()
    finally:
        garbage.resume()
        garbage.postpone(usual)


def spawn(
    work: Callable[[], object],
    failed: Callable[[BaseException], object],
    room: int = garbage.MANY,
) -> Flag:
    """Run `work` in the background, and return a flag that is set when it has ended.

    Raises RuntimeError if no thread can be started.
    """
    try:
        # A thread with no memory for its first frame would say so on the job's stderr.
        mmap.mmap(-1, _ROOM_BYTES, access=mmap.ACCESS_COPY).close()
    except TimeoutError:  # never the kernel's, but a job's own alarm
        raise
    except (OSError, MemoryError):
        raise RuntimeError("there is no memory for a thread") from None
    ended = Flag()

    def run() -> None:
        ident = system_id = 0
        try:
            garbage.thread_began(room)
            ident, system_id = get_ident(), get_native_id()
            own_threads[ident] = room
            _system_ids.add(system_id)
            _starting.discard(ended)
            if sys.platform != "win32":
                # A signal that landed here would not interrupt the job's blocking calls.
                faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
            # Or PyTorch's profiler would keep each of our calls, by the gigabyte.
            with untraced():
                work()
        except BaseException as error:  # noqa: BLE001 - Python would print it on the job's stderr
            try:  # noqa: SIM105 - `suppress` needs memory, and there may be none
                failed(error)
            except Exception:  # noqa: BLE001
                pass
        finally:
            _starting.discard(ended)
            _ended_system_ids.append(system_id)
            _system_ids.discard(system_id)
            own_threads.pop(ident, None)
            ended.set()
            try:  # noqa: SIM105 - `suppress` needs memory, and there may be none
                garbage.resume()
            except MemoryError:
                pass

    _starting.add(ended)
    if get_ident() in own_threads:
        garbage.expect_thread()
    try:
        if _is_exiting[0] and get_ident() in own_threads:
            raise RuntimeError("the job is ending")
        start_new_thread(untraced_from_the_start(run), ())
    except RuntimeError:
        _starting.discard(ended)
        raise
    return ended


def asking_the_main_thread(target: object) -> Callable[[], int]:
    """A C call, after which the main thread soon asks for `target`'s truth. It gives 0 if so.

    That is how Python code gets to run as a pending call, which must be a C function.
    """
    import ctypes

    api = ctypes.pythonapi
    return partial(api["Py_AddPendingCall"], api["PyObject_IsTrue"], ctypes.py_object(target))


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
    if not spawn(lambda: results.append(work()), errors.append).wait_awake(timeout_s):
        raise TimeoutError(f"no answer within {timeout_s:g} s")
    if not errors:
        return results[0]
    if isinstance(errors[0], Exception):
        raise errors[0]
    raise RuntimeError(f"it raised {errors[0]!r}")
