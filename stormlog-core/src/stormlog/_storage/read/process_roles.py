"""Work out who each of a recording's processes is: a rank, a launcher or a worker."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import attrs
import cattrs

from stormlog._model.events import Failure, Joined, ProcessSeen
from stormlog._model.format import Closed, Placement, converter
from stormlog._model.records import Process
from stormlog._storage.read.part import Part

# Hosts' clocks agree no better than this.
_OVERLAP_S = 2.0


@attrs.define(kw_only=True, eq=False)
class _Life:
    """One process, of those that may have had its pid in turn."""

    host: str
    pid: int
    start_s: float
    parent_pid: int | None
    command: str = ""
    # The watcher that saw it. Containers can share a host's name, and not its pids.
    watcher: int | None = None
    has_recorder: bool = False
    end_s: float = 0.0
    # Its recorder saw it end, and with no error.
    finished: bool = False
    # From its environment, and from its framework.
    given: Placement | None = None
    joined: Joined | None = None
    parent: "_Life | None" = None
    is_rank: bool = False
    restart: int = 0

    @property
    def place(self) -> Placement | None:
        if not self.joined:
            return self.given
        rank, size = self.joined.rank, self.joined.world_size
        given = self.given
        # A RANK that was left in a shell reaches all the processes that `spawn` starts.
        is_stale = (
            given and (given.given_by, given.world_size) == ("RANK", size) and given.rank != rank
        )
        # A framework's world may leave out TensorFlow's parameter servers, or be this rank alone.
        if given and (given.world_size or 0) >= size and not is_stale:
            return given
        return Placement(rank=rank, world_size=size, restart=given.restart if given else 0)

    def ancestors(self) -> Iterator["_Life"]:
        seen, life = {self}, self.parent
        while life and life not in seen:
            yield life
            seen.add(life)
            life = life.parent


class Lineage:
    def __init__(self, parts: Sequence[Part], starts_s: Sequence[float]) -> None:
        self._lives: dict[object, _Life] = {}
        self._by_pid: dict[tuple[str, int], list[_Life]] = defaultdict(list)
        self._writers: dict[int, _Life] = {}
        for number, (part, start_s) in enumerate(zip(parts, starts_s, strict=True)):
            self._read(number, part, start_s)
        lives = sorted(self._lives.values(), key=lambda life: life.start_s)
        for life in lives:
            self._by_pid[life.host, life.pid].append(life)
        for life in lives:
            if life.parent_pid is not None and (
                kin := self._kin(life.host, life.parent_pid, life.watcher)
            ):
                life.parent = kin[max(bisect_right([k.start_s for k in kin], life.start_s) - 1, 0)]
        _find_ranks(lives)
        _count_restarts(lives)
        self._processes = {life: self._process(life) for life in self._lives.values()}
        self._unseen: dict[tuple[str, int], Process] = {}

    @property
    def processes(self) -> list[Process]:
        return [*self._processes.values(), *self._unseen.values()]

    @property
    def places(self) -> dict[Process, Placement]:
        """Of each rank's own process."""
        lives = self._processes.items()
        return {process: life.place for life, process in lives if life.is_rank and life.place}

    def writer(self, number: int) -> Process | None:
        """The process that wrote a part, unless that is a watcher."""
        return self._processes[self._writers[number]] if number in self._writers else None

    def owners(self, number: int, host: str, pid: int) -> list[tuple[float, Process]]:
        """Who had a pid that a part speaks of, and from when."""
        if lives := self._kin(host, pid, number):
            return [(life.start_s, self._processes[life]) for life in lives]
        unseen = Process(pid=pid, role="child", host=host)
        return [(0.0, self._unseen.setdefault((host, pid), unseen))]

    def _kin(self, host: str, pid: int, watcher: int | None) -> list[_Life]:
        lives = self._by_pid.get((host, pid), [])
        return [life for life in lives if life.watcher in (None, watcher)] or lives

    def _read(self, number: int, part: Part, start_s: float) -> None:
        manifest = part.manifest

        def life_of(pid: int, birth: object, parent_pid: int | None, time_s: float) -> _Life:
            new = _Life(host=manifest.host, pid=pid, start_s=time_s, parent_pid=parent_pid)
            life = self._lives.setdefault((manifest.host, manifest.boot_id, pid, str(birth)), new)
            life.start_s = min(life.start_s, time_s)
            return life

        own = None
        if manifest.writer != "watcher":
            own = life_of(manifest.pid, manifest.birth, manifest.parent_pid, start_s)
            given = None if manifest.rank is None else Placement(rank=manifest.rank)
            own.command, own.given = manifest.command, manifest.placement or given
            own.has_recorder, self._writers[number] = True, own
            kinds = {event["kind"] for event in part.events}
            own.finished = Closed.kind in kinds and Failure.kind not in kinds
            own.end_s = start_s + part.end_s
        for event in part.events:
            if event["kind"] == ProcessSeen.kind and isinstance(event.get("pid"), int):
                parent_pid = event.get("parent_pid")
                parent_pid = parent_pid if isinstance(parent_pid, int) else None
                life = life_of(
                    event["pid"], event.get("birth"), parent_pid, start_s + event["time_s"]
                )
                life.command, life.watcher = str(event.get("command")), number
                # `srun stormlog run -- ./solver` has a rank, though no recorder.
                if parent_pid == manifest.pid and not (own or life.has_recorder):
                    life.given = manifest.placement
            elif own and event["kind"] == Joined.kind:
                with suppress(cattrs.BaseValidationError):
                    own.joined = converter.structure(event, Joined)

    def _process(self, life: _Life) -> Process:
        above = list(life.ancestors())
        rank = next((each for each in (life, *above) if each.is_rank), None)
        place = rank.place if rank else None
        # A shell or a launcher above a process does not make it a worker.
        is_top = not above or (life.has_recorder and not any(a.has_recorder for a in above))
        return Process(
            pid=life.pid,
            role="main" if life.is_rank or is_top else "child",
            rank=place.rank if place else None,
            host=life.host,
            command=life.command,
            restart=rank.restart if rank else 0,
            reuse=self._by_pid[life.host, life.pid].index(life),
        )


def _find_ranks(lives: list[_Life]) -> None:
    """Workers inherit a rank's variables, and under srun so does the torchrun that starts it."""
    for life in lives:
        above = [ancestor for ancestor in life.ancestors() if ancestor.has_recorder]
        is_inherited = above and (above[0].given == life.given or any(a.joined for a in above))
        life.is_rank = bool(life.joined or (life.given and not is_inherited))
    for life in [life for life in lives if life.is_rank]:
        for ancestor in life.ancestors():
            if ancestor.is_rank and not ancestor.joined and not _are_peers(ancestor, life):
                ancestor.is_rank = False


def _are_peers(parent: _Life, child: _Life) -> bool:
    """Rank 0 may start the other ranks itself."""
    first, second = parent.place, child.place
    assert first and second
    is_one_world = (first.given_by, first.world_size) == (second.given_by, second.world_size)
    return is_one_world and first.rank != second.rank


def _count_restarts(lives: list[_Life]) -> None:
    """torchrun does not count the restarts that it makes because a host came or went."""
    ranks = [(life, place) for life in lives if life.is_rank and (place := life.place)]
    latest: dict[tuple[int, str], tuple[_Life, Placement]] = {}
    resized: dict[int | None, int] = {}
    newcomers = []
    for life, place in ranks:
        life.restart = place.restart
        if (place.rank, life.command) in latest:
            earlier, was = latest[place.rank, life.command]
            was_cut_short = not earlier.finished and earlier.end_s < life.start_s + _OVERLAP_S
            life.restart = earlier.restart + max(place.restart - was.restart, was_cut_short)
            resized.setdefault(place.world_size, life.restart)
        elif place.world_size != ranks[0][1].world_size:
            newcomers.append((life, place))
        latest[place.rank, life.command] = life, place
    for life, place in newcomers:
        life.restart = resized.get(place.world_size, life.restart)
