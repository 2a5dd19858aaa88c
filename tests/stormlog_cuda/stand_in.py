"""Set up a machine for the stand-in NVML library, and change it from inside a job."""

import os
import subprocess
import time
from pathlib import Path

MIB = 2**20
TOTAL = 16_384 * MIB
RESERVE = 300 * MIB
NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, MISMATCH, UNKNOWN = 3, 4, 9, 15, 18, 999
IN_FULL, WITHOUT_SIZE, NOT_AT_ALL, AS_CLIENT = 1, 2, 0, 3
# Above Linux's highest limit for process ids.
HOST_PID = 5_000_000

_HERE = Path(__file__).parent


def build(folder):
    library = Path(folder, "libnvidia-ml.so.1")
    source = _HERE.with_name("simulated_gpu") / "nvml.c"
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", library, source], check=True
    )
    return library


def machine(library, folder, *lines):
    """The environment in which a new process finds this machine."""
    Path(folder, "machine").write_text("".join(f"{line}\n" for line in lines))
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(
            filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])
        ),
        "PYTHONPATH": str(_HERE.parent),
        "FAKE_NVML": str(Path(folder, "machine")),
        "FAKE_NVML_CALLS": str(Path(folder, "calls")),
    }


def uuid(id):
    return f"5e1f7a3c-9b2d-4c6e-8f10-{id:012}"


def init(error=0, delay_ms=0):
    return f"init {error} {delay_ms}"


def gpu(id, *, handle=0, memory=0, listing=0, listing_cpu_us=0):
    return f"gpu {id} {TOTAL} {RESERVE} {handle} {memory} {listing} {listing_cpu_us}"


def process(id, pid, size, shown=IN_FULL):
    return f"process {id} {pid} {size} {shown}"


def change(*lines):
    """Add lines, in place of those about the same GPU or the same process on it."""

    def subject(line):
        return tuple(line.split()[: 3 if line.startswith("process") else 2])

    path = Path(os.environ["FAKE_NVML"])
    state = {subject(line): line for line in (*path.read_text().splitlines(), *lines)}
    path.with_suffix(".new").write_text("".join(f"{line}\n" for line in state.values()))
    path.with_suffix(".new").replace(path)


def calls(folder=None):
    path = Path(folder, "calls") if folder else Path(os.environ["FAKE_NVML_CALLS"])
    return path.read_text().splitlines() if path.exists() else []


def await_call(call, times=2):
    """Wait for more of a call. Of two, the second began after the latest change."""
    wanted, deadline = calls().count(call) + times, time.monotonic() + 60
    while calls().count(call) < wanted:
        assert time.monotonic() < deadline, f"no {call!r} came"
        time.sleep(0.02)


def hold(id, size, *, pid=None, shown=IN_FULL):
    """Take memory on a GPU, and wait until the watcher has looked."""
    change(process(id, pid or os.getpid(), size, shown))
    await_call(f"memory {id}", 3)
