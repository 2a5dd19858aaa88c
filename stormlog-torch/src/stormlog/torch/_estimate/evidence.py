"""Gather what the rules for remedies need to know of an estimated job."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import attrs
import torch

from stormlog.plugin import Moment, PeakPart, Settings, Situation
from stormlog.torch import _settings, _techniques
from stormlog.torch._attributes import mro_of, name_of
from stormlog.torch._estimate.ledger import Account, Block

_BACKWARD = "the backward pass"


class Evidence:
    """The job's objects may be gone by its end, so they are read as they are met."""

    def __init__(self) -> None:
        # In a script's process every object is the job's, its loaders and its trainer too.
        self.reads_everything = False
        self._found: dict[object, None] = {}

    def see(self, objects: Iterable[object]) -> None:
        for cls, alike in groupby(objects, type):
            # A fake tensor would answer as our own modes tell it to.
            if not issubclass(cls, torch.Tensor):
                readers = [*filter(None, (_settings.reader(cls), _techniques.reader(torch, cls)))]
                found = (each for obj in alike if readers for read in readers for each in read(obj))
                self._found |= dict.fromkeys(found)
            if any(name_of(base) == "FSDPModule" for base in mro_of(cls)):
                self._found["sharding"] = None

    def see_the_rest(self) -> None:
        if self.reads_everything:
            self.reads_everything = False
            self.see(sorted(gc.get_objects(), key=lambda each: id(type(each))))

    def situation(
        self, device: str, account: Account, part_of: Callable[[Block], PeakPart], **fields: Any
    ) -> Situation:
        self.see_the_rest()
        moments = [_moment(account, top, part_of) for top in _tops(account.blocks, part_of)]
        parts = [part for moment in moments for part in moment.parts]
        techniques = {each for each in self._found if isinstance(each, str)}
        # The second run of a checkpoint is the only graph that a backward pass builds.
        if any(p.role == "activations" and p.activity == _BACKWARD and p.module for p in parts):
            techniques.add("checkpointing")
        return Situation(
            device=device,
            moments=tuple(moments),
            techniques=frozenset(techniques),
            settings=tuple(each for each in self._found if isinstance(each, Settings)),
            packages=frozenset({"torch"}),
            **fields,
        )


def _tops(blocks: Sequence[Block], part_of: Callable[[Block], PeakPart]) -> list[Block]:
    """The allocation that brought each activity to its highest, the highest of all first."""
    changes = [(block.born, block) for block in blocks]
    changes += [(block.died, block) for block in blocks if block.died is not None]
    activity_of: dict[int, str | None] = {}
    level, tops = 0, dict[str | None, tuple[int, Block]]()
    for position, block in sorted(changes, key=lambda change: change[0]):
        level += block.size_bytes if position == block.born else -block.size_bytes
        if position == block.born:
            if id(block.frames) not in activity_of:
                activity_of[id(block.frames)] = part_of(block).activity
            doing = activity_of[id(block.frames)]
            if level > tops.get(doing, (0,))[0]:
                tops[doing] = level, block
    return [block for _, block in sorted(tops.values(), key=lambda top: -top[0])]


def _moment(account: Account, last: Block, part_of: Callable[[Block], PeakPart]) -> Moment:
    sizes: Counter[PeakPart] = Counter()
    for block in (each for each in account.blocks if each.is_alive(last.born)):
        part = attrs.evolve(part_of(block), bytes=0)
        # An estimate calls all that a forward pass makes an activation, with or without a graph.
        if part.role == "activations" and not block.has_graph:
            part = attrs.evolve(part, role="temporaries")
        sizes[part] += block.size_bytes
    parts = tuple(attrs.evolve(part, bytes=size) for part, size in sizes.most_common())
    return Moment(bytes=sizes.total(), parts=parts, running=part_of(last))
