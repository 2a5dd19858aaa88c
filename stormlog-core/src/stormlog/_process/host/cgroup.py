"""Find and read the memory cgroup that binds a process, in either version of the interface."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import attrs

from stormlog._process.host.process import read_file

# Version 1 writes "no limit" as a number just below 2**63.
_NO_LIMIT = 2**62


@attrs.frozen
class _Files:
    limit: str
    usage: str
    # What begins the names in memory.stat that include the groups below.
    total: str
    kills: str


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "memory.oom_control")
_V2 = _Files("memory.max", "memory.current", "", "memory.events")


@attrs.frozen
class Cgroup:
    limit_bytes: int | None
    _own: Path
    # The ancestor with the lowest limit, whose usage is what counts against it.
    _binding: Path
    _files: _Files

    @property
    def name(self) -> str:
        return str(self._binding)

    def used_bytes(self) -> int | None:
        """Usage, less the page cache that the kernel would drop before it kills."""
        usage = read_number(self._binding / self._files.usage)
        # Unlike `file` and `cache`, these two lists have no shared memory and no locked pages.
        lists = rf"^{self._files.total}(?:in)?active_file (\d+)"
        cache = re.findall(lists, _text(self._binding / "memory.stat"), re.MULTILINE)
        return max(usage - sum(map(int, cache)), 0) if usage is not None and cache else None

    def oom_kills(self) -> int | None:
        return read_number(self._own / self._files.kills, "oom_kill")


def find_cgroup(pid: int, root: Path = Path("/")) -> Cgroup | None:
    try:
        lines = (root / f"proc/{pid}/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text().splitlines()
    except (OSError, ValueError):
        return None
    entries = [line.split(":", 2) for line in lines if line.count(":") >= 2]
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    # A hybrid host lists both versions, and only version 1 then has the memory controller.
    files, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get(""))
    for mount in mounts if path else ():
        before, found, after = mount.partition(" - cgroup2 " if files is _V2 else " - cgroup ")
        if not found or (files is _V1 and "memory" not in re.split("[ ,]", after)):
            continue
        mounted, point = before.split()[3:5]
        top = own = root / point.lstrip("/")
        # In a container the path may be the host's, while the mount is already the group.
        with suppress(ValueError):
            inside = top / PurePosixPath(str(path)).relative_to(mounted)
            own = inside if inside.is_dir() else top
        # Outermost first: of two equal limits, the one that more processes share binds sooner.
        groups = [group for group in (*reversed(own.parents), own) if group.is_relative_to(top)]
        limits = [(read_number(group / files.limit), group) for group in groups]
        limits.append((read_number(own / "memory.stat", "hierarchical_memory_limit"), own))
        real = [(limit, group) for limit, group in limits if limit and limit < _NO_LIMIT]
        limit, binding = min(real, key=lambda pair: pair[0], default=(None, own))
        return Cgroup(limit, own, binding, files)
    return None


def read_number(path: Path, key: str = "") -> int | None:
    """The number that a kernel file holds, or the one on its line that starts with `key`."""
    match = re.search(rf"^{key}:?\s+(\d+)" if key else r"^(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    try:
        return read_file(str(path)).decode()
    except OSError:
        return ""
