"""Follow `torch.distributed`: this process's rank and groups, and what torchrun sees of ranks."""

from typing import Any

from stormlog.plugin import Collective, FrameworkCollector, Joined, RankEnded

_MOST_GROUPS = 256


class Groups(FrameworkCollector):
    """NCCL takes a group's buffers when the group is made, or else at its first collective."""

    module_name, measures = "torch.distributed.distributed_c10d", "PyTorch's process groups"

    def __init__(self) -> None:
        self._has_joined = False
        # By name, whether the group has yet to be used.
        self._unused: dict[str, bool] = {}

    def is_started(self, c10d: Any) -> bool:
        return c10d._world.default_pg is not None

    def read(self, c10d: Any) -> None:
        world = c10d._world
        if not world.pg_names:
            self._unused.clear()
            return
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


def _collectives(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # only some backends count
        return None


class Launcher(FrameworkCollector):
    """torchrun exits 1 whatever ended a rank, or restarts it, but logs the rank's own code."""

    module_name = "torch.distributed.elastic.multiprocessing.api"
    measures = "how torchrun's ranks ended"

    def attach(self, api: Any) -> None:
        note = self.sink.guard(self._note)

        def note_and_keep(record: Any) -> bool:
            note(record)
            return True

        api.logger.addFilter(note_and_keep)
        self.undo.callback(api.logger.removeFilter, note_and_keep)

    def _note(self, record: Any) -> None:
        words = str(record.msg)
        if words.startswith("failed (exitcode: %s) local_rank: %s (pid: %s)"):
            self.sink.emit(RankEnded(pid=record.args[2], returncode=record.args[0]))
        elif words.startswith(("Sending process %s closing", "Closing process %s via")):
            self.sink.emit(RankEnded(pid=record.args[0]))
