"""Read the folders of one job, and refuse those of two."""

from pathlib import Path

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.format import MANIFEST_FILE, RUN_FILE, Header, Manifest, read_header
from stormlog._storage.read.part import Part, read_part
from stormlog._storage.read.process_roles import ProcessRoles
from stormlog._storage.rendezvous.claims import seats_in

# As in HOST/stormlog-runs/NAME, when each host's working directory was copied.
_DEEPEST = 3
# Runs that share no id must have overlapped, give or take a wrong time zone.
_MOST_APART_S = 86400.0


@attrs.frozen
class _Folder:
    path: Path
    header: Header | None
    manifests: dict[Path, Manifest]
    unread: list[str]


def recordings_in(folder: Path) -> list[Path]:
    """The folder itself if it is a recording, or else the nearest that it holds."""
    for depth in range(_DEEPEST + 1):
        if found := sorted(folder.glob("*/" * depth + RUN_FILE)):
            return [marker.parent for marker in found]
    return []


def gather(paths: list[Path]) -> tuple[list[Part], list[str]]:
    """The writers' parts, and the headers that could not be read, each with the reason."""
    folders: list[_Folder] = []
    for path in paths:
        path.stat()
        if not (found := recordings_in(path) if path.is_dir() else []):
            raise StormlogError(
                f"{path} is not a recording: it has no {RUN_FILE} in it. `stormlog run` makes one."
            )
        try:
            folders += map(_folder, found)
        except StormlogError:  # a newer format
            if len(paths) > 1 or len(found) == 1:
                raise
            raise _not_one(paths, found) from None
    if not _may_be_one_job(folders):
        raise _not_one(paths, [folder.path for folder in folders])
    parts: dict[Path, Part] = {}
    # Two hosts may have been given copies of one shared folder.
    known: set[Manifest] = set()
    for folder in folders:
        for path, manifest in folder.manifests.items():
            if manifest not in known and (part := read_part(path, manifest)):
                parts[path] = part
        known.update(folder.manifests.values())
    if len(folders) > 1 and not _fit_together(folders, parts):
        raise _not_one(paths, [folder.path for folder in folders])
    in_order = sorted(parts.values(), key=lambda part: part.manifest.order)
    return in_order, [name for folder in folders for name in folder.unread]


def _folder(path: Path) -> _Folder:
    header, manifests, unread = None, {}, []
    try:
        header = read_header(path / RUN_FILE, Header)
    except ValueError as error:
        unread.append(f"{RUN_FILE} ({error})")
    for file in path.glob(f"*/{MANIFEST_FILE}"):
        try:
            manifests[file.parent] = read_header(file, Manifest)
        except FileNotFoundError:
            continue  # a worker that was replaced by a count just now
        except ValueError as error:
            unread.append(f"all of {file.parent.name}, for lack of its {MANIFEST_FILE} ({error})")
    return _Folder(path, header, manifests, unread)


def _may_be_one_job(folders: list[_Folder]) -> bool:
    """Judge by the manifests alone, which spares reading a year of unrelated runs."""
    jobs = {folder.header.job for folder in folders if folder.header} - {None}
    starts = [min(m.started_unix_s for m in f.manifests.values()) for f in folders if f.manifests]
    is_named = len(jobs) == 1 and all(folder.header and folder.header.job for folder in folders)
    apart_s = max(starts, default=0) - min(starts, default=0)
    return is_named or (len(jobs) <= 1 and apart_s < _MOST_APART_S)


def _fit_together(folders: list[_Folder], parts: dict[Path, Part]) -> bool:
    """Without one name they have to be ranks of one world, and none of them there twice."""
    is_one_id = len({folder.header.launch_name for folder in folders if folder.header}) == 1
    if all(folder.header and folder.header.job for folder in folders):
        originals = {folder.header: folder.path for folder in folders}.values()
        seats = [seat for path in originals for seat in seats_in(path)]
        if len(set(seats)) == len(seats):
            return True
        # As with two commands of one batch script, the name does not make them one run.
        is_one_id = False
    taken: set[object] = set()
    sizes = set()
    for folder in folders:
        if own := [parts[path] for path in folder.manifests if path in parts]:
            places = ProcessRoles(own, [part.manifest.started_unix_s for part in own]).places
            # An elastic job gives a rank to another host when it restarts.
            ranks = {(p.rank, p.host if is_one_id else None) for p in places}
            if ranks & taken or not (ranks or is_one_id):
                return False
            taken |= ranks
            sizes |= {place.world_size for place in places.values()} - {None}
    return is_one_id or len(sizes) <= 1


def _not_one(paths: list[Path], folders: list[Path]) -> StormlogError:
    if len(paths) == 1:
        return StormlogError(
            f"{paths[0]} is not a recording, but holds those of several runs."
            f" Did you mean {folders[-1]}?"
        )
    names = ", ".join(map(str, folders[:3])) + ", ..." * (len(folders) > 3)
    return StormlogError(
        f"{names} are not parts of one job: they name different jobs, have a rank in common or"
        " have no ranks. Analyse them one by one."
    )
