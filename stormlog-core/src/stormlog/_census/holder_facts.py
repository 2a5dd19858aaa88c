"""Find out more about a holder that grows: its name, its line, and what the source says of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import attrs

from stormlog._base.lazy import loaded
from stormlog._census import naming
from stormlog._census.census import Surveyor
from stormlog._census.layouts import Step, Variable
from stormlog._census.lines import LibraryCalls, LineWatch
from stormlog._census.naming import Group
from stormlog._census.probe_placement import probes_for
from stormlog._census.safe_read import Rest, read_safely
from stormlog._census.source.gathering import gathering_at
from stormlog._census.source.keepers import keeper_of
from stormlog._census.tracing import tracing
from stormlog._census.tree import Node
from stormlog._model.observations import Gain, Gathering, Keeper
from stormlog._model.origins.packages import library_at, standard_module_of
from stormlog._model.records import Library, Location
from stormlog._model.source import STANDARD_LIBRARY
from stormlog._process.originals import time
from stormlog._process.threads import within

_MOST_TRACES = 3
# Code reaches a holder by one of the last few names on the way to it.
_LAST_NAMES = 3
_LAST_NAME = re.compile(r"([A-Za-z_]\w*)(?:'\])?$")


class _Known:
    traces: int = 0
    location: Location | None = None
    calls: LibraryCalls = ()
    users_name: str | None = None
    # None until it has been looked for.
    library_path: Sequence[Step] | None = None
    is_read: bool = False
    keeper: Keeper | None = None
    gathering: Gathering | None = None


class HolderFacts:
    def __init__(self, surveyor: Surveyor, rest: Rest, is_lasting: Callable[[Node], bool]) -> None:
        self._surveyor, self._rest, self._is_lasting = surveyor, rest, is_lasting
        self._known: dict[object, _Known] = defaultdict(_Known)

    def lacks_a_name(self, group: Group) -> bool:
        """Whether it is a container that no name reaches, and has not been sought in a library."""
        return not (group.name or group.steps[0]) and self._known[group.key].library_path is None

    def find_name(self, group: Group) -> bool:
        """Whether a container that none of the user's names reaches was found in a library."""
        if not self.lacks_a_name(group):
            return False
        # It is tried once, even if it is stopped.
        known = self._known[group.key]
        known.library_path = ()
        path = self._surveyor.path_in_libraries(self._rest, group.node.path[0].identity)
        known.library_path = [*path, *group.steps[1:]] if path else ()
        return bool(path)

    def find_lines(
        self,
        groups: Sequence[Group],
        turns: Iterable[Callable[[], object]],
        cost_s: float,
        longest_s: float,
        found: Callable[[], object] = lambda: None,
    ) -> float:
        """Trace the job, which runs during each of `turns`, and take at most `cost_s` from it.

        `found` is called at each new line, since the next slow step may be the job's last.
        Returns how long it only waited for the job.
        """
        unplaced = (group for group in groups if not self.has_line(group))
        groups = [group for group in unplaced if self._known[group.key].traces < _MOST_TRACES]
        if not groups:
            return 0
        for group in groups:
            self._known[group.key].traces += 1
        placed = probes_for(groups, self._is_lasting, self._surveyor, self._rest)
        probes = {group.key: probe for group, probe in zip(groups, placed, strict=True) if probe}
        if not probes:
            return 0
        names = frozenset(name for group in groups for name in self._names(group))
        watch = LineWatch([*probes.values()], allowance_s=cost_s, longest_s=longest_s, names=names)
        started_s = time.monotonic()
        with ExitStack() as stack:
            start = partial(stack.enter_context, tracing(watch, self._surveyor.shield))
            # Before Python 3.12, it traces every thread but the one that starts it.
            if self._surveyor.job_waits:
                within(longest_s, start)
            else:
                start()
            for turn in turns:
                turn()
                is_over = watch.is_over or time.monotonic() >= started_s + longest_s
                if self._take_lines(probes, watch):
                    found()
                if is_over:
                    break
        return max(time.monotonic() - started_s - watch.spent_s, 0)

    def has_line(self, group: Group) -> bool:
        return self._known[group.key].location is not None

    def _take_lines(self, keys: Iterable[object], watch: LineWatch) -> bool:
        has_changed = False
        for key, line, calls in zip(keys, watch.locations(), watch.library_calls(), strict=True):
            known = self._known[key]
            has_changed |= (known.location, known.calls) != (line, calls)
            known.location, known.calls = line, calls
        return has_changed

    def read_source(self, group: Group) -> bool:
        """Returns whether it said anything new."""
        known, names = self._known[group.key], self._names(group)
        location, calls = known.location, known.calls
        if known.is_read or not (location or calls):
            return False
        known.is_read = True
        # To parse takes long, and keeps the GIL.
        safely = partial(read_safely, rest=self._rest, job_waits=self._surveyor.job_waits)
        if (seen := _seen_adding(calls)) and not seen.is_standard:
            known.keeper = safely(lambda _: keeper_of(seen, calls, names))
        elif location and not seen:
            known.gathering = safely(lambda _: gathering_at(location, names[-1] if names else None))
        return bool(known.keeper or known.gathering)

    def _names(self, group: Group) -> list[str]:
        steps = self._known[group.key].library_path or group.steps
        words = (step.name if isinstance(step, Variable) else step for step in steps)
        names = [found[1] for word in words if (found := _LAST_NAME.search(word))]
        return [name for name in names if name not in ("self", "cls")][-_LAST_NAMES:]

    def gain(self, group: Group, device: str, span_s: float) -> Gain:
        """With all that has been found for it."""
        gain = group.gain(device, span_s)
        holder, known = gain.holder, self._known[group.key]
        if path := known.library_path:
            holder = attrs.evolve(holder, name=naming.spell(path), is_users=naming.is_users(path))
        if holder.is_users:
            known.users_name = known.users_name or holder.name
        if known.users_name:
            holder = attrs.evolve(holder, name=known.users_name, is_users=True)
        keeper = known.keeper or _seen_adding(known.calls) or _owner(known.library_path)
        makers = map(_installed, (group.node.notes.item_module, holder.array_package))
        maker = next(filter(None, makers), None)
        return attrs.evolve(
            gain,
            holder=holder,
            location=known.location,
            library=keeper.library if keeper and not keeper.is_standard else maker,
            keeper=keeper,
            resetter=_resetter(group) if keeper else None,
            gathering=known.gathering,
        )


def _seen_adding(calls: LibraryCalls) -> Keeper | None:
    """Where a package has had Python's own modules do it, that package keeps it."""
    for file, line, function in calls:
        if library := library_at(file, line):
            return Keeper(library=library, function=f"{function}()")
    for file, line, function in calls[:1]:
        name, path = standard_module_of(file) or "", file.removeprefix(STANDARD_LIBRARY)
        library = Library(name=name, file=path, line=line)
        return Keeper(library=library, function=f"{function}()", is_standard=True)
    return None


def _resetter(group: Group) -> str | None:
    """That of the nearest object on the way to the holder."""
    for index, node in reversed(list(enumerate(group.node.path[:-1]))):
        owner = naming.spell(group.steps[: index + 1]) if node.notes.resetter else None
        if owner and naming.is_users(group.steps[: index + 1]):
            path, _, scope = owner.partition(" ")
            return f"{path}.{node.notes.resetter}() {scope}".strip()
    return None


def _owner(path: Sequence[Step] | None) -> Keeper | None:
    """The library whose global leads to it."""
    first = path[0] if path and not naming.is_users(path) else None
    library = _installed(first.name.rpartition(".")[0]) if isinstance(first, Variable) else None
    return Keeper(library=library) if library else None


def _installed(module: str | None) -> Library | None:
    file = loaded(module or "", "__file__")
    return library_at(file) if type(file) is str else None
