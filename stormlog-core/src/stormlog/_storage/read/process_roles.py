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
class _Node:
    """One process in the job's tree. Others may have had its pid before or after it."""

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
    parent: "_Node | None" = None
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

    def ancestors(self) -> Iterator["_Node"]:
        seen, node = {self}, self.parent
        while node and node not in seen:
            yield node
            seen.add(node)
            node = node.parent


class ProcessRoles:
    def __init__(self, parts: Sequence[Part], starts_s: Sequence[float]) -> None:
        self._nodes: dict[object, _Node] = {}
        self._by_pid: dict[tuple[str, int], list[_Node]] = defaultdict(list)
        self._writers: dict[int, _Node] = {}
        for number, (part, start_s) in enumerate(zip(parts, starts_s, strict=True)):
            self._read(number, part, start_s)
        nodes = sorted(self._nodes.values(), key=lambda node: node.start_s)
        for node in nodes:
            self._by_pid[node.host, node.pid].append(node)
        for node in nodes:
            if node.parent_pid is not None and (
                found := self._with_pid(node.host, node.parent_pid, node.watcher)
            ):
                node.parent = found[
                    max(bisect_right([n.start_s for n in found], node.start_s) - 1, 0)
                ]
        _find_ranks(nodes)
        _count_restarts(nodes)
        self._processes = {node: self._process(node) for node in self._nodes.values()}
        self._unseen: dict[tuple[str, int], Process] = {}

    @property
    def processes(self) -> list[Process]:
        return [*self._processes.values(), *self._unseen.values()]

    @property
    def places(self) -> dict[Process, Placement]:
        """Of each rank's own process."""
        nodes = self._processes.items()
        return {process: node.place for node, process in nodes if node.is_rank and node.place}

    def writer(self, number: int) -> Process | None:
        """The process that wrote a part, unless that is a watcher."""
        return self._processes[self._writers[number]] if number in self._writers else None

    def owners(self, number: int, host: str, pid: int) -> list[tuple[float, Process]]:
        """Who had a pid that a part speaks of, and from when."""
        if nodes := self._with_pid(host, pid, number):
            return [(node.start_s, self._processes[node]) for node in nodes]
        unseen = Process(pid=pid, role="child", host=host)
        return [(0.0, self._unseen.setdefault((host, pid), unseen))]

    def _with_pid(self, host: str, pid: int, watcher: int | None) -> list[_Node]:
        nodes = self._by_pid.get((host, pid), [])
        return [node for node in nodes if node.watcher in (None, watcher)] or nodes

    def _read(self, number: int, part: Part, start_s: float) -> None:
        manifest = part.manifest

        def node_of(pid: int, birth: object, parent_pid: int | None, time_s: float) -> _Node:
            new = _Node(host=manifest.host, pid=pid, start_s=time_s, parent_pid=parent_pid)
            node = self._nodes.setdefault((manifest.host, manifest.boot_id, pid, str(birth)), new)
            node.start_s = min(node.start_s, time_s)
            return node

        own = None
        if manifest.writer != "watcher":
            own = node_of(manifest.pid, manifest.birth, manifest.parent_pid, start_s)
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
                node = node_of(
                    event["pid"], event.get("birth"), parent_pid, start_s + event["time_s"]
                )
                node.command, node.watcher = str(event.get("command")), number
                # `srun stormlog run -- ./solver` has a rank, though no recorder.
                if parent_pid == manifest.pid and not (own or node.has_recorder):
                    node.given = manifest.placement
            elif own and event["kind"] == Joined.kind:
                with suppress(cattrs.BaseValidationError):
                    own.joined = converter.structure(event, Joined)

    def _process(self, node: _Node) -> Process:
        above = list(node.ancestors())
        rank = next((each for each in (node, *above) if each.is_rank), None)
        place = rank.place if rank else None
        # A shell or a launcher above a process does not make it a worker.
        is_top = not above or (node.has_recorder and not any(a.has_recorder for a in above))
        return Process(
            pid=node.pid,
            role="main" if node.is_rank or is_top else "child",
            rank=place.rank if place else None,
            host=node.host,
            command=node.command,
            restart=rank.restart if rank else 0,
            reuse=self._by_pid[node.host, node.pid].index(node),
        )


def _find_ranks(nodes: list[_Node]) -> None:
    """Workers inherit a rank's variables, and under srun so does the torchrun that starts it."""
    for node in nodes:
        above = [ancestor for ancestor in node.ancestors() if ancestor.has_recorder]
        is_inherited = above and (above[0].given == node.given or any(a.joined for a in above))
        node.is_rank = bool(node.joined or (node.given and not is_inherited))
    for node in [node for node in nodes if node.is_rank]:
        for ancestor in node.ancestors():
            if ancestor.is_rank and not ancestor.joined and not _are_peers(ancestor, node):
                ancestor.is_rank = False


def _are_peers(parent: _Node, child: _Node) -> bool:
    """Rank 0 may start the other ranks itself."""
    first, second = parent.place, child.place
    assert first and second
    is_one_world = (first.given_by, first.world_size) == (second.given_by, second.world_size)
    return is_one_world and first.rank != second.rank


def _count_restarts(nodes: list[_Node]) -> None:
    """torchrun does not count the restarts that it makes because a host came or went."""
    ranks = [(node, place) for node in nodes if node.is_rank and (place := node.place)]
    latest: dict[tuple[int, str], tuple[_Node, Placement]] = {}
    resized: dict[int | None, int] = {}
    newcomers = []
    for node, place in ranks:
        node.restart = place.restart
        if (place.rank, node.command) in latest:
            earlier, was = latest[place.rank, node.command]
            was_cut_short = not earlier.finished and earlier.end_s < node.start_s + _OVERLAP_S
            node.restart = earlier.restart + max(place.restart - was.restart, was_cut_short)
            resized.setdefault(place.world_size, node.restart)
        elif place.world_size != ranks[0][1].world_size:
            newcomers.append((node, place))
        latest[place.rank, node.command] = node, place
    for node, place in newcomers:
        node.restart = resized.get(place.world_size, node.restart)
