"""What tells this host, this boot and one process apart from all others."""

from contextlib import suppress

from stormlog._process.host.process import stat_fields
from stormlog._process.originals import open, os


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")


def birth_of(pid: int) -> int | None:
    """The kernel's tick at which a process was forked, which exec does not change."""
    with suppress(OSError, ValueError, IndexError):
        return int(stat_fields(pid)[19])
    return None


def boot_id() -> str | None:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None
