"""Ask NVIDIA's driver about its GPUs. Nothing here creates a CUDA context."""

import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

import attrs

from stormlog.plugin import Device, Unmeasured

_LIBRARY = "libnvidia-ml.so.1"
NO_LIBRARY = "NVIDIA's driver is not installed: its NVML library was not found"

_MEMORY, _PROCESSES = "the memory in use", "each process's memory"
_INTEGRATED = "it shares the host's RAM, so what is free on the host counts for both"
# The build that gVisor's kernel claims to be, in every release.
_GVISOR = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
# The first drivers of series 535 list longer entries, so that other fields are read as ids.
_NO_PID = 2**32 - 1
_SCRAMBLED = "nvidia-ml-py misreads this driver's list of processes; upgrade both"

# NVML's return codes.
_NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _DRIVER_NOT_LOADED = 3, 4, 6, 9
_LIBRARY_NOT_FOUND, _FUNCTION_NOT_FOUND, _GPU_IS_LOST, _VERSION_MISMATCH = 12, 13, 15, 18
_LASTING = {
    _NOT_SUPPORTED: "the driver does not report it",
    _NO_PERMISSION: "the driver denies this user access",
    _FUNCTION_NOT_FOUND: "the driver is too old to report it",
    _GPU_IS_LOST: "the driver has lost the GPU; the kernel's log has an Xid error that says why",
}
_AT_START = {
    _NO_PERMISSION: _LASTING[_NO_PERMISSION],
    _DRIVER_NOT_LOADED: "NVIDIA's driver is not loaded",
    _LIBRARY_NOT_FOUND: NO_LIBRARY,
    _VERSION_MISMATCH: "NVIDIA's library and kernel module are of different versions, as they are"
    " between a driver upgrade and the next reboot",
}


class Unavailable(Exception):
    """NVML did not start. With `absent`, that is because the machine has no NVIDIA GPU."""

    def __init__(self, reason: str, *, absent: bool = False) -> None:
        super().__init__(reason)
        self.absent = absent


def may_be_installed() -> bool:
    """Much cheaper than importing pynvml, which most machines have no use for."""
    import ctypes

    try:
        # On Windows, pynvml knows where to look.
        return sys.platform == "win32" or bool(ctypes.CDLL(_LIBRARY))
    except OSError:
        return False


def is_gvisor() -> bool:
    """There the driver takes the whole sandbox for one process, and lists it as process 1."""
    return sys.platform == "linux" and os.uname().version == _GVISOR


class Driver:
    """A session with NVML. Starting one takes seconds if the GPUs are not in persistence mode."""

    def __init__(self, report: Callable[[Unmeasured], object]) -> None:
        """`report` is told of each question that the driver does not answer."""
        if not may_be_installed():
            raise Unavailable(NO_LIBRARY, absent=True)
        try:
            import pynvml
        except ImportError:
            raise Unavailable("pynvml is missing: pip install nvidia-ml-py") from None
        self.nvml: Any = pynvml
        self.report = report
        # A scheduler keeps other jobs' GPUs from us, which is no gap in this job's figures.
        self.forbidden: list[str] = []
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            reason = _AT_START.get(error.value, f"NVML did not start: {error}")
            absent = error.value in (_LIBRARY_NOT_FOUND, _DRIVER_NOT_LOADED)
            raise Unavailable(reason, absent=absent) from None
        if not count:
            self.close()
            raise Unavailable("NVIDIA's driver lists no GPU", absent=True)
        self.gpus = [gpu for index in range(count) for gpu in self._open(index)]

    def _open(self, index: int) -> list["Gpu"]:
        name = f"nvml:{index}"
        try:
            handle = self.nvml.nvmlDeviceGetHandleByIndex(index)
            if self._is_partitioned(handle):
                return list(self._instances(name, handle))
            return [Gpu(self, name, handle)]
        except self.nvml.NVMLError as error:
            if error.value == _NO_PERMISSION:
                self.forbidden.append(name)
            else:
                self.report(Unmeasured(what=name, reason=_reason(error)))
            return []

    def _is_partitioned(self, handle: Any) -> bool:
        with suppress(self.nvml.NVMLError):
            current_mode, _ = self.nvml.nvmlDeviceGetMigMode(handle)
            return bool(current_mode)
        return False

    def _instances(self, name: str, parent: Any) -> Iterator["Gpu"]:
        """Under MIG the whole GPU's figures take privileges, and an instance's are what bind."""
        for index in range(self.nvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
            try:
                handle = self.nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
            except self.nvml.NVMLError as error:
                if error.value not in (_NOT_FOUND, _NO_PERMISSION):
                    raise
            else:
                yield Gpu(self, f"{name}.{index}", handle)

    def close(self) -> None:
        # NVML counts its users, so the job's own session outlives ours.
        with suppress(self.nvml.NVMLError):
            self.nvml.nvmlShutdown()


class Gpu:
    """A whole GPU, or one MIG instance. Each answer is None if the driver does not give it."""

    def __init__(self, driver: Driver, name: str, handle: Any) -> None:
        self._nvml, self._report, self._handle = driver.nvml, driver.report, handle
        self._name = name
        self._refused: set[str] = set()
        self._lost = False
        # Whether the last list had process 1 more than once.
        self.repeats_pid_1 = False
        device = Device(
            name=name,
            model=self._ask(self._nvml.nvmlDeviceGetName),
            uuid=self._ask(self._nvml.nvmlDeviceGetUUID),
        )
        if device.integrated:
            import psutil  # not at the top: every process of the job loads this module

            # Some drivers refuse, and others count the kernel's cached files as used.
            self._refused.add(_MEMORY)
            self._report(Unmeasured(what=f"{_MEMORY} on {name}", reason=_INTEGRATED))
            capacity: int | None = psutil.virtual_memory().total
        else:
            capacity = memory.total if (memory := self.memory()) else None
        self.device = attrs.evolve(device, capacity_bytes=capacity)

    def memory(self) -> Any:
        """An object with `total`, `used` and `free`. `used` includes the driver's own reserve."""
        return self._ask(self._nvml.nvmlDeviceGetMemoryInfo, _MEMORY)

    def reserve_bytes(self) -> int | None:
        """What the driver keeps for itself. Only those from version 510 on say."""
        nvml = self._nvml
        memory = self._ask(lambda handle: nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2))
        return None if memory is None else int(memory.reserved)

    def processes(self, own: Container[int] = ()) -> dict[int, int | None] | None:
        """The bytes that each computing process holds. This can take milliseconds."""
        listed = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, _PROCESSES)
        sizes = {entry.pid: entry.usedGpuMemory for entry in listed or ()}
        self.repeats_pid_1 = sum(entry.pid == 1 for entry in listed or ()) > 1
        # The only one listed may be the server of the Multi-Process Service, and not its clients.
        if sizes and not any(pid in own for pid in sizes):
            ask = getattr(self._nvml, "nvmlDeviceGetMPSComputeRunningProcesses", None)
            clients = self._ask(ask) if ask else None
            sizes |= {entry.pid: entry.usedGpuMemory for entry in clients or ()}
        if _NO_PID in sizes:
            self._report(Unmeasured(what=f"{_PROCESSES} on {self._name}", reason=_SCRAMBLED))
            return None
        return None if listed is None else sizes

    def _ask(self, query: Callable[[Any], Any], figure: str | None = None) -> Any:
        if self._lost or figure in self._refused:
            return None
        try:
            return query(self._handle)
        except UnicodeDecodeError:  # in WSL, driver 555 garbles a GPU's name
            return None
        except self._nvml.NVMLError as error:
            # A process that starts between pynvml's two calls can outgrow its buffer.
            if figure and error.value != self._nvml.NVML_ERROR_INSUFFICIENT_SIZE:
                self._lost = error.value == _GPU_IS_LOST
                what = self._name if self._lost else f"{figure} on {self._name}"
                self._report(Unmeasured(what=what, reason=_reason(error)))
                if error.value in _LASTING:
                    self._refused.add(figure)
            return None


def _reason(error: Any) -> str:
    return _LASTING.get(error.value) or f"the driver failed at least once: {error}"
