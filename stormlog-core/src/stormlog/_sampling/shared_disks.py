"""Spare a file system that others use too, when thousands of ranks record on it."""

from contextlib import suppress
from pathlib import Path

from stormlog._process.originals import open, os
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, FLUSH_S
from stormlog._storage.rendezvous.launch import placement

# Up to this many write twice a second. More of them write as often in all.
_MOST_RANKS = 1024
_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "weka", "panfs", "cifs", "smb", "fuse", "dvs")


def interval_in(folder: Path, interval_s: float, mounts: str = "/proc/self/mounts") -> float:
    """The default is lengthened, since a process writes only when it has something new."""
    ranks = (place.world_size or 1) if (place := placement()) else 1
    is_crowd = interval_s == DEFAULT_INTERVAL_S and ranks > _MOST_RANKS
    if is_crowd and _kind_of(folder, mounts).startswith(_SHARED):
        return FLUSH_S * ranks / _MOST_RANKS
    return interval_s


def _kind_of(folder: Path, mounts: str) -> str:
    kinds = {}
    with suppress(OSError, ValueError), open(mounts, errors="surrogateescape") as file:
        for _, point, kind, *_ in map(str.split, file):
            kinds[Path(point.replace("\\040", " "))] = kind
    path = Path(os.path.realpath(folder))
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "")
