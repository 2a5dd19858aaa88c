"""Follow `torch.distributed`: this process's rank and groups, and what torchrun sees of ranks."""

from collections.abc import Callable
from typing import Any

from stormlog._plugins.kit.collector import needed_for, when_imported
from stormlog.plugin import Collective, Collector, Joined, RankEnded, Readings

_GROUPS, _RANKS_ENDS = "PyTorch's process groups", "how torchrun's ranks ended"
_MOST_GROUPS = 256


class Groups(Collector):
    """NCCL takes a group's buffers when the group is made, or else at its first collective."""

    def __init__(self) -> None:
        self._c10d: Any = None
        self._has_joined = False
        # By name, whether the group has yet to be used.
        self._unused: dict[str, bool] = {}

    def start(self) -> None:
        when_imported(self.sink, "torch.distributed.distributed_c10d", self._attach, _GROUPS)

    def _attach(self, c10d: Any) -> None:
        self._c10d = c10d

    @needed_for(_GROUPS)
    def forked(self) -> None:
        # A rank's worker inherits its group, and is no rank.
        if self._c10d and self._c10d._world.default_pg is not None:
            self._c10d = None

    @needed_for(_GROUPS)
    def sample(self) -> Readings:
        world = self._c10d and self._c10d._world
        if not world or not world.pg_names:
            self._unused.clear()
            return {}
        if not self._has_joined and (everyone := world.default_pg) is not None:
            self._has_joined = True
            if everyone.size() > 1:
                self.sink.emit(Joined(rank=everyone.rank(), world_size=everyone.size()))
        for group, name in list(world.pg_names.items())[:_MOST_GROUPS]:
            if name not in self._unused:
                self._unused[name] = True
                self.sink.emit(Collective(what=f"the creation of process group {name}"))
            if self._unused[name] and (count := _collectives(group)) != 0:
                self._unused[name] = False
                if count:
                    self.sink.emit(Collective(what=f"the first collective of process group {name}"))
        return {}


def _collectives(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # only some backends count
        return None


class Launcher(Collector):
    """torchrun exits 1 whatever ended a rank, or restarts it, but logs the rank's own code."""

    def __init__(self) -> None:
        self._logger: Any = None

    def start(self) -> None:
        self._read: Callable[[Any], None] = self.sink.guard(self._note)
        api = "torch.distributed.elastic.multiprocessing.api"
        when_imported(self.sink, api, self._attach, _RANKS_ENDS)

    @needed_for(_RANKS_ENDS)
    def _attach(self, api: Any) -> None:
        self._logger = api.logger
        self._logger.addFilter(self._filter)

    def _filter(self, record: Any) -> bool:
        self._read(record)
        return True

    def _note(self, record: Any) -> None:
        words = str(record.msg)
        if words.startswith("failed (exitcode: %s) local_rank: %s (pid: %s)"):
            self.sink.emit(RankEnded(pid=record.args[2], returncode=record.args[0]))
        elif words.startswith(("Sending process %s closing", "Closing process %s via")):
            self.sink.emit(RankEnded(pid=record.args[0]))

    def stop(self) -> None:
        if self._logger:
            self._logger.removeFilter(self._filter)
