"""Follow a process and its descendants."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import filterfalse

from stormlog._model.events import ProcessSeen
from stormlog._model.redaction.commands import command_line
from stormlog._process.budget import Budget
from stormlog._process.host import listing
from stormlog._process.host.identity import birth_of
from stormlog._process.host.listing import arguments_of, environment_of, parent_of
from stormlog._process.host.process import is_census
from stormlog._process.originals import os, time
from stormlog._storage.rendezvous.launch import scheduled_as
from stormlog._storage.write.identity import RUN_VARIABLE

# A child may still show its parent's command when it is found, so it is read again.
_SETTLED_S = 1.0
# After a look that found no new member, as most do.
_AFTER_MISS_S = 0.25
_MOST_ANCESTORS = 64


class ProcessTree:
    """Processes stay members when their parent dies, since their memory is still the job's."""

    def __init__(self, root_pid: int, *, excluding: int | None = None, mark: str = "") -> None:
        """`mark` is in the run's variable that the job's processes inherit, and in no other."""
        self._mark, self._adopters = mark, set(_ancestors(root_pid) if mark else ())
        self.pids = [root_pid]
        self._excluding = excluding
        self._known: set[int] = set()
        # The frozen copies that the job has made as the watcher's children.
        self._copies: set[int] = set()
        self._newest_pid: bytes | None = None
        self._budget = Budget(initial_s=0.2, share=0.001)
        self._scanned_s = self._resting_until_s = 0.0
        self._unsettled: dict[int, tuple[float, ProcessSeen | None]] = {
            root_pid: (time.monotonic(), None)
        }

    def update(self) -> list[ProcessSeen]:
        now_s = time.monotonic()
        if now_s >= self._resting_until_s:
            self._scan_if_stale(now_s)
        if self._copies:
            self._copies = set(filter(_is_unreaped, self._copies))
        return list(self._describe(now_s)) if self._unsettled else []

    def _scan_if_stale(self, now_s: float) -> None:
        newest = listing.newest_pid()
        # Births move the kernel's pid counter. Deaths do not, but they can wait.
        stale = newest is None or newest != self._newest_pid
        stale |= len(self.pids) > 1 and now_s - self._scanned_s > 2
        if stale and self._budget.credit_s > 0:
            self._newest_pid, self._scanned_s = newest, now_s
            with self._budget.spend():
                self._scan(now_s)
        else:
            self._resting_until_s = now_s + _AFTER_MISS_S

    def _scan(self, now_s: float) -> None:
        alive = listing.all_pids()
        children: dict[int | None, list[int]] = {}
        for pid in alive - self._known - {self._excluding, *self.pids}:
            parent = parent_of(pid)
            if parent == self._excluding and is_census(pid):
                self._copies.add(pid)
            # An orphan whose parent was gone before we looked, as after `os.system("server &")`.
            if self.pids and parent in self._adopters and self._is_ours(pid):
                parent = self.pids[0]
            children.setdefault(parent, []).append(pid)
        members = [pid for pid in self.pids if pid in alive]
        for pid in members:
            for child in filterfalse(is_census, children.get(pid, ())):
                members.append(child)
                self._unsettled[child] = (now_s, None)
        if self._known and members == self.pids:
            self._resting_until_s = now_s + _AFTER_MISS_S
        self.pids, self._known = members, alive

    def _is_ours(self, pid: int) -> bool:
        env = environment_of(pid)
        # A job that this one has submitted inherits the variable too.
        return self._mark in env.get(RUN_VARIABLE, "") and scheduled_as(env) == scheduled_as()

    def _describe(self, now_s: float) -> Iterator[ProcessSeen]:
        for pid, (found_s, earlier) in list(self._unsettled.items()):
            if earlier and now_s - found_s < _SETTLED_S:
                continue
            del self._unsettled[pid]
            # First, or one that ends meanwhile has none, and is not matched with its recorder.
            birth, command = birth_of(pid), command_line(arguments_of(pid))
            if (parent := parent_of(pid)) is None:
                continue
            seen = ProcessSeen(pid=pid, parent_pid=parent, command=command, birth=birth)
            if not earlier:
                self._unsettled[pid] = (found_s, seen)
            if not earlier or (command and command != earlier.command):
                yield seen


def _is_unreaped(child: int) -> bool:
    with suppress(ChildProcessError):
        return not os.waitpid(child, os.WNOHANG)[0]
    return False


def _ancestors(pid: int) -> Iterator[int]:
    """One of them takes in the orphans. On Windows, ids that were used again can form a ring."""
    for _ in range(_MOST_ANCESTORS):
        if not (pid := parent_of(pid) or 0):
            return
        yield pid
