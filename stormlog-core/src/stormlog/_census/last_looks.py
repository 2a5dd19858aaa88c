"""Keep the figures of the last few looks, and say what has changed since."""

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from stormlog._census import naming
from stormlog._census.census import GARBAGE, Snapshot
from stormlog._model.looks import GARBAGE_NAME, Change, ChangeKind, Changes, Total
from stormlog._model.observations import DeviceContents
from stormlog._process.originals import os

# A size takes 16 bytes.
_MOST_LOOKS, _MOST_SIZES = 32, 250_000
_LEAST_CHANGE_OF_A_HOLDER = 16 * 1024
_MOST_OF_A_KIND = 4


class Figures(NamedTuple):
    """Numbers and names only, so that nothing of the job's is kept alive."""

    time_s: float
    bytes: int | None
    items: int | None
    # The parts that were measured to the end, each by a number that stands for it.
    identities: "array[int]"
    sizes: "array[int]"
    # Of the largest, which can so be named once they are gone.
    names: dict[int, str]
    # No part was left out, so one that is missing did not exist.
    is_whole: bool


# By process, since a fork inherits this, and by device or holder. The oldest comes first.
_looks: dict[tuple[int, str, str], Figures] = {}


def recall() -> dict[str, Figures]:
    """The holders' figures. A frozen copy cannot ask for them, since it has another pid."""
    looks = _looks.copy().items()
    return {name: each for (pid, device, name), each in looks if pid == os.getpid() and not device}


def remember(figures: Figures, *, device: str = "", holder: str = "") -> Figures | None:
    """Returns those that they replace."""
    key = os.getpid(), device, holder
    earlier = _looks.pop(key, None)
    _looks[key], sizes = figures, 0
    for age, (other, each) in enumerate(reversed(_looks.copy().items())):
        sizes += len(each.sizes)
        if age >= _MOST_LOOKS or sizes > _MOST_SIZES:
            _looks.pop(other, None)
    return earlier


def compared(then: Figures, now: Figures, name_of: Callable[[int], str]) -> Changes:
    """`name_of` names a part that exists now."""
    gains: dict[ChangeKind, dict[int, int]] = defaultdict(dict)
    for key, kind, gain in _differences(then, now):
        gains[kind][key] = gain
    largest = []
    for kind, found in gains.items():
        named = {key: abs(n) for key, n in found.items() if kind != "gone" or key in then.names}
        for key in heapq.nlargest(_MOST_OF_A_KIND, named, named.__getitem__):
            name = then.names[key] if kind == "gone" else name_of(key)
            largest.append(Change(name=name, kind=kind, bytes=found[key]))
    totals = (
        Total(name=k, count=len(found), bytes=sum(found.values())) for k, found in gains.items()
    )
    return Changes(
        ago_s=round(now.time_s - then.time_s, 3),
        bytes=_less(now.bytes, then.bytes),
        items=_less(now.items, then.items),
        largest=_by_size(largest),
        totals=tuple(totals),
    )


def _by_size(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(sorted(changes, key=lambda change: -abs(change.bytes)))


def _less(now: int | None, then: int | None) -> int | None:
    return None if now is None or then is None else now - then


def _differences(then: Figures, now: Figures) -> Iterator[tuple[int, ChangeKind, int]]:
    before, after = _sizes(then), _sizes(now)
    for key, size in after.items():
        if key not in before:
            if then.is_whole:
                yield key, "new", size
        elif gain := size - before[key]:
            yield key, "grown" if gain > 0 else "shrunk", gain
    if now.is_whole:
        yield from ((key, "gone", -size) for key, size in before.items() if key not in after)


def _sizes(figures: Figures) -> dict[int, int]:
    return dict(zip(figures.identities, figures.sizes, strict=True))


def changes_on(devices: Iterable[DeviceContents], snapshot: Snapshot) -> Iterator[Changes]:
    """Of the holders that this look at the whole process lists, or that the last one did."""
    names = {}
    for node in snapshot.nodes[1:]:
        steps = [link.step for link in node.path]
        names[node] = GARBAGE_NAME if steps == [GARBAGE] else naming.spell(steps)
    for contents in devices:
        sizes = Counter[int]()
        for node, name in names.items():
            # A step that has no name leaves a child with its parent's.
            if (
                name
                and not node.is_partial
                and not (node.parent and names.get(node.parent) == name)
            ):
                sizes[hash(name)] += round(node.tally.get((contents.device, "bytes"), 0))
        listed = (GARBAGE_NAME if each.garbage else each.name for each in contents.holders)
        now = Figures(
            time_s=snapshot.time_s,
            bytes=contents.used_bytes,
            items=None,
            identities=array("q", +sizes),
            sizes=array("q", (+sizes).values()),
            names={hash(name): name for name in listed if name},
            is_whole=not snapshot.is_cut,
        )
        if then := remember(now, device=contents.device):
            yield _of_listed(contents.device, then, now, then.names | now.names)


def _of_listed(device: str, then: Figures, now: Figures, names: Mapping[int, str]) -> Changes:
    found = [
        Change(name=names[key], kind=kind, bytes=gain)
        for key, kind, gain in _differences(then, now)
        if key in names and abs(gain) >= _LEAST_CHANGE_OF_A_HOLDER
    ]
    return Changes(
        device=device,
        ago_s=round(now.time_s - then.time_s, 3),
        bytes=_less(now.bytes, then.bytes),
        largest=_by_size(found),
    )
