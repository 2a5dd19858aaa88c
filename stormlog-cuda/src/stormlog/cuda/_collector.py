"""Sample each NVIDIA GPU from outside the job: its memory, and the share of each job process."""

import math
import time

import attrs

from stormlog.cuda._nvml import Driver, Gpu, Unavailable, is_gvisor, may_be_installed
from stormlog.plugin import (
    Budget,
    Collector,
    DeviceSeen,
    Readings,
    Series,
    Unmeasured,
    series_names,
    spawn,
)

NO_PROCESS_FIGURES = "the driver lists processes without their memory, as on Windows and in WSL"
FOREIGN_PIDS = (
    "the driver lists none of the job's processes; in a container it may know them only by the"
    " host's ids, unless that is started with --pid=host"
)
ALL_AS_ONE = "the driver lists only process 1, which under gVisor stands for every process"

_ONLY_THE_SERVER = "the driver lists the server of the Multi-Process Service, and not its clients"
_ALL = "NVIDIA's figures for the GPUs"
_RELIST_S = 1.0
# Less than any CUDA context, and more than the driver's own bookkeeping.
_UNLISTED_BYTES = 64 * 2**20


@attrs.define
class _Watched:
    gpu: Gpu
    used: Series
    free: Series
    reserve: Series
    reserve_bytes: int | None
    used_bytes: int | None = None
    # What was true when the processes were last listed.
    listed_s: float = -math.inf
    listed_used_bytes: int | None = None
    others: set[int] = attrs.field(factory=set)
    holds_job: bool = False
    least_used_bytes: float = math.inf

    def needs_listing(self, pids: set[int], now_s: float) -> bool:
        """No process's share moves unless the total does, and the total is far cheaper to read."""
        # A process may be on the GPU before the watcher knows that it is the job's.
        if self.used_bytes != self.listed_used_bytes or self.others & pids:
            return True
        return (self.holds_job or self.used_bytes is None) and now_s - self.listed_s >= _RELIST_S

    def has_filled(self) -> bool:
        """Whether memory has been taken since the emptiest time that this was asked."""
        if self.used_bytes is None:
            return False
        self.least_used_bytes = min(self.least_used_bytes, self.used_bytes)
        return self.used_bytes - self.least_used_bytes >= _UNLISTED_BYTES


class DriverMemory(Collector):
    runs_in = "watcher"

    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._is_connecting = False
        self._watched: list[_Watched] = []
        self._memory_budget = Budget(initial_s=0.03, share=0.0005)
        self._listing_budget = Budget(initial_s=0.1, share=0.001)
        self._found_job = False
        self._all_are_pid_1 = is_gvisor()
        # Why the job may be on a GPU though the driver lists none of its processes.
        self._why_unlisted: str | None = None

    def start(self) -> None:
        # On a thread of its own, or the host would go unsampled while the driver wakes up.
        if may_be_installed():
            self._is_connecting = True
            spawn(self._connect, self._not_connected)

    def _connect(self) -> None:
        driver = self._driver = Driver(self.sink.declare)
        for gpu in driver.gpus:
            self.sink.declare(DeviceSeen(device=gpu.device))
        self._watched = [
            _Watched(
                gpu,
                used=Series(series_names.USED, gpu.device.name, scope="device"),
                free=Series(series_names.FREE, gpu.device.name, scope="device"),
                reserve=Series(series_names.DRIVER_RESERVE, gpu.device.name, scope="device"),
                reserve_bytes=gpu.reserve_bytes(),
            )
            for gpu in driver.gpus
        ]
        self._is_connecting = False

    def _not_connected(self, error: BaseException) -> None:
        if not isinstance(error, Unavailable):
            self.sink.declare(Unmeasured(what=_ALL, reason=f"{type(error).__name__}: {error}"))
        elif not error.absent:
            self.sink.declare(Unmeasured(what=_ALL, reason=str(error)))
        self._is_connecting = False

    def sample(self) -> Readings:
        readings: dict[Series, float | None] = {}
        watched = self._watched
        if not watched or self._memory_budget.credit_s <= 0:
            return readings
        with self._memory_budget.spend():
            for each in watched:
                memory = each.gpu.memory()
                each.used_bytes = readings[each.used] = memory and memory.used
                readings[each.free] = memory and memory.free
                readings[each.reserve] = memory and each.reserve_bytes
            pids, now_s = self._own(set(self.sink.pids())), time.monotonic()
            due = [each for each in watched if each.needs_listing(pids, now_s)]
        # Longest unlisted first, so that each GPU gets its turn when the budget is short.
        for each in sorted(due, key=lambda each: each.listed_s):
            if self._listing_budget.credit_s > 0:
                with self._listing_budget.spend():
                    readings |= self._list(each, pids)
        return readings

    def _own(self, pids: set[int]) -> set[int]:
        """The ids that mean the job's own processes when the driver lists them."""
        return pids - {1} if self._all_are_pid_1 else pids

    def _list(self, watched: _Watched, pids: set[int]) -> dict[Series, float | None]:
        listed, name = watched.gpu.processes(pids), watched.gpu.device.name
        watched.listed_s = time.monotonic()
        if listed is None:
            return {}
        self._all_are_pid_1 |= watched.gpu.repeats_pid_1
        pids = self._own(pids)
        job = {pid: size for pid, size in listed.items() if pid in pids}
        watched.listed_used_bytes = watched.used_bytes
        # One that has left holds nothing. In a container, one of these is the job itself.
        readings: dict[Series, float | None] = {
            Series(series_names.NEIGHBOUR, name, scope="device", pid=pid): (
                0 if pid in job else listed.get(pid, 0)
            )
            for pid in watched.others | (listed.keys() - pids)
        }
        if watched.gpu.repeats_pid_1:
            # Each entry may have its own size or that of all, so none is any one process's.
            del readings[Series(series_names.NEIGHBOUR, name, scope="device", pid=1)]
            readings[Series(series_names.NEIGHBOUR, name, scope="device")] = listed[1] or 0
            self.sink.declare(Unmeasured(what=series_names.JOBS_SHARE, reason=ALL_AS_ONE))
        watched.others, watched.holds_job = listed.keys() - pids, bool(job)
        self._found_job |= bool(job)
        if None in job.values():
            what = f"the job's own memory on {name}"
            self.sink.declare(Unmeasured(what=what, reason=NO_PROCESS_FIGURES))
        if not (self._found_job or self._why_unlisted):
            # Some drivers list nothing at all to a container.
            if has_foreign_pids(listed) if listed else watched.has_filled():
                self._why_unlisted = FOREIGN_PIDS
            elif listed.keys() == {1}:
                self._why_unlisted = ALL_AS_ONE
            elif len(listed) == 1 and _is_mps_server(*listed):
                self._why_unlisted = _ONLY_THE_SERVER
        return readings | {Series(series_names.DRIVER, name, pid=pid): n for pid, n in job.items()}

    def stop(self) -> None:
        if self._is_connecting:
            self.sink.declare(
                Unmeasured(what=_ALL, reason="the driver had not answered by the end")
            )
        # Until the end, the job may just not have reached the GPU yet.
        if self._why_unlisted and not self._found_job:
            self.sink.declare(Unmeasured(what=series_names.JOBS_SHARE, reason=self._why_unlisted))
        if self._driver:
            self._driver.close()


def has_foreign_pids(listed: dict[int, int | None]) -> bool:
    import psutil  # not at the top: every process of the job loads this module

    return not all(map(psutil.pid_exists, listed))


def _is_mps_server(pid: int) -> bool:
    import psutil

    try:
        # The kernel keeps 15 characters of "nvidia-cuda-mps-server".
        return bool(psutil.Process(pid).name().startswith("nvidia-cuda-mps"))
    except psutil.Error:
        return False
