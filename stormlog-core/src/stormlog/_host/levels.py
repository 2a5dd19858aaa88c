"""Read this process's size and high-water mark, quickly enough for both ends of every phase."""

import mmap
import os
import sys
from collections.abc import Callable

from stormlog._host.process import HAS_PROC, read_file, read_memory

if sys.platform == "linux":
    from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage

# Resident bytes, their high-water mark, and virtual bytes.
Levels = tuple[int, int | None, int | None]


class OwnLevels:
    """Only `status` has the mark, and it costs three times what `statm` does.

    So it is read again only if `getrusage` shows that the mark may have moved. That call's own
    mark is never given out: it is counted less finely, and it starts at the parent's.
    """

    def __init__(self, read: Callable[[str], bytes] = read_file) -> None:
        self._read = read
        # From the last full reading. It is one value, since any thread may read or replace it.
        self._last: tuple[int, int | None, int, int] | None = None

    def read(self) -> Levels | None:
        """None if the system does not show them."""
        if last := self._last:
            usage_mark, faults, mark, least = last
            # RUSAGE_THREAD has the whole process's mark, and does not visit each thread.
            usage = getrusage(RUSAGE_THREAD if faults is None else RUSAGE_SELF)
            if usage[2] == usage_mark and (faults is None or faults == usage[6] + usage[7]):
                try:
                    size, resident, _ = self._read("/proc/self/statm").split(b" ", 2)
                except TimeoutError:  # never the kernel's, but a job's own alarm
                    raise
                except (OSError, ValueError):
                    return None
                if (rss := int(resident) * mmap.PAGESIZE) >= least:
                    return rss, rss if rss > mark else mark, int(size) * mmap.PAGESIZE
        return self._read_in_full()

    def _read_in_full(self) -> Levels | None:
        usage = getrusage(RUSAGE_SELF) if sys.platform == "linux" and HAS_PROC else None
        if (memory := read_memory(os.getpid(), self._read)) is None:
            return None
        rss, mark = memory.rss_bytes, memory.peak_bytes
        if usage and mark:
            has_risen = self._last and usage.ru_maxrss > self._last[0]
            # While the parent's mark hides ours, any page fault may have set a new high.
            is_hidden = usage.ru_maxrss * 1024 > mark and not has_risen
            faults = usage.ru_minflt + usage.ru_majflt if is_hidden else None
            # At the high, the mark is the level itself, and the kernel may keep a lower one.
            self._last = usage.ru_maxrss, faults, mark, rss if rss == mark else 0
        return rss, mark, memory.virtual_bytes
