"""The memory that a job shares with its frozen copy: two flags, and the copy's answer."""

import ctypes
import io
import mmap
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from stormlog._base.errors import StoppedError
from stormlog._base.text import MIB
from stormlog._frozen.copy_safety import NoCopyError
from stormlog._isolation import own_imports
from stormlog._model.error_text import harmless_description
from stormlog._process.libc import libc
from stormlog._process.originals import time

# It begins with a semaphore.
_UNWANTED_AT, _LENGTH_AT, _ANSWER_AT, _BYTES = 56, 64, 72, 16 * MIB
_LENGTH = struct.Struct("Q")
_Time = ctypes.c_long * 2


class BadCopyError(StoppedError):
    """It may have caught another thread at a bad moment, so another copy is worth a try."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """By our own imports, since `sys.modules` is the job's."""
        return attrgetter(name)(__import__(module, fromlist=(name.partition(".")[0],)))


class Channel:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BYTES)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._semaphore = ctypes.c_void_p(start)
        libc().sem_init(self._semaphore, 1, 0)

    def close(self) -> None:
        self._memory.close()

    def release_the_job(self) -> None:
        libc().sem_post(self._semaphore)

    def is_released_within(self, seconds: float) -> bool:
        """It waits with the GIL held."""
        until = _Time(*divmod(int((time.time() + seconds) * 1e9), 10**9))
        return not libc().sem_timedwait(self._semaphore, until)

    def give_up(self) -> None:
        self._memory[_UNWANTED_AT] = 1

    @property
    def is_wanted(self) -> bool:
        return not self._memory[_UNWANTED_AT]

    def answer(self, result: object) -> None:
        """Only the first answer counts."""
        if _LENGTH.unpack_from(self._memory, _LENGTH_AT) == (0,):
            # To pickle is to import, and the job may have files of its own by those names.
            with own_imports():
                answer = pickle.dumps(result)
            self._memory[_ANSWER_AT : _ANSWER_AT + len(answer)] = answer
            _LENGTH.pack_into(self._memory, _LENGTH_AT, len(answer))

    @contextmanager
    def answering_faults(self) -> Iterator[None]:
        try:
            yield
        except StoppedError as error:
            self.answer(error)
        except OSError as error:
            self.answer(NoCopyError.of(error))
        except MemoryError:
            self.answer(NoCopyError("the copy of the process ran out of memory"))
        except Exception as error:  # noqa: BLE001 - a fault of ours, which the recorder reports
            self.answer(RuntimeError(harmless_description(error)))

    def result(self) -> Any:
        (length,) = _LENGTH.unpack_from(self._memory, _LENGTH_AT)
        if not length:
            raise BadCopyError("the copy of the process crashed, or could not start")
        result = _Unpickler(io.BytesIO(self._memory[_ANSWER_AT : _ANSWER_AT + length])).load()
        if isinstance(result, Exception):
            raise result
        return result
