"""Say what filled a device at one moment of its allocator's history."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import attrs

from stormlog._model.history import roles
from stormlog._model.history.backward import Passes, born
from stormlog._model.history.replay import Block, Replay, replay
from stormlog._model.history.stacks import Stack, Stacks, is_in
from stormlog._model.origins.activities import BACKWARD, FORWARD
from stormlog._model.origins.stacks import made_by
from stormlog._model.peak import Moment, PartRole, PeakPart, stage_of

# What PyTorch's allocator rounds a request up to.
_UNIT = 512
_LEAST_LOOKALIKES, _MOST_SEARCHED = 3, 20_000
_MOST_STAGES = 6
# Of the whole, what the blocks of one origin and size must take for that size to be told.
_LEAST_COUNTED = 0.01
_UNKNOWN = PeakPart()


def moments_in(snapshot: Mapping[str, Any], device: int, backward_call: Stack = ()) -> list[Moment]:
    """In a snapshot of this process: the highest moment, that of the last failed request, if any,
    and the highest of the next few stages, such as the optimizer's step.

    `backward_call` is the stack of a `backward()`, for the passes that do not show their own.
    """
    trace = snapshot["device_traces"][device]
    at_end = {
        block["address"]: Block(block["size"], block.get("frames") or (), block["requested_size"])
        for segment in snapshot["segments"]
        if segment["device"] == device
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    past = replay(trace, at_end, _UNIT)
    history = History(past, made_by, backward_call)
    return [
        attrs.evolve(
            history.at(at), unix_s=trace[max(at - 1, 0)]["time_us"] / 1e6 if trace else None
        )
        for at in (past.peak, *map(born, past.failures[-1:]), *history.runners_up())
    ]


class History:
    def __init__(
        self, past: Replay, describe: Callable[[Stack], PeakPart], backward_call: Stack = ()
    ) -> None:
        """`describe` is `made_by`, for the machine that the history is from."""
        self._past, self._describe, self._backward_call = past, describe, backward_call
        self._stacks = Stacks()
        self._passes = Passes(past, self._stacks, backward_call)
        self._described: dict[tuple[int, ...], PeakPart] = {}

    def at(self, moment: int) -> Moment:
        # The largest are described first, since `describe` may have a budget.
        alive = sorted(self._past.alive_at(moment), key=lambda block: -block.size)
        lasting = Counter(block.requested for block in alive if self._may_have_a_gradient(block))
        parts = {block: self._part(block, moment, lasting) for block in alive}
        parts |= self._inferred(parts)
        alike: Counter[tuple[PeakPart, int]] = Counter()
        for block, part in parts.items():
            alike[part, block.requested] += block.size
        sizes: Counter[PeakPart] = Counter()
        for (part, each), size in alike.items():
            is_large = size >= _LEAST_COUNTED * self._past.allocated[moment] and part != _UNKNOWN
            sizes[attrs.evolve(part, each_bytes=each) if is_large else part] += size
        failed = next((each for each in self._past.failures if each.born == moment), None)
        last = failed or next((each for each in alive if each.born == moment > 0), None)
        running = self._part(last, moment, lasting) if last else None
        return Moment(
            bytes=self._past.allocated[moment],
            parts=tuple(attrs.evolve(part, bytes=size) for part, size in sizes.most_common()),
            running=running,
            request=attrs.evolve(running, bytes=failed.size) if running and failed else None,
        )

    def runners_up(self) -> list[int]:
        levels, tops = self._past.allocated, dict[Hashable, int]()
        # Memory that goes on rising is not yet at a top.
        highs = (b for b in self._past.blocks if b.born and _is_top(levels, b.born))
        for block in sorted(highs, key=lambda block: -levels[block.born]):
            doing = BACKWARD if block in self._passes.of else stage_of(self._made(block))
            tops.setdefault(doing, block.born)
        return list(tops.values())[1:_MOST_STAGES]

    def _origin(self, *stacks: Stack) -> PeakPart:
        """The stacks must stay alive, since they are known by their ids."""
        if (key := tuple(map(id, stacks))) not in self._described:
            self._described[key] = self._describe(sum(stacks, ())) if any(stacks) else _UNKNOWN
        return self._described[key]

    def _made(self, block: Block) -> PeakPart:
        return self._origin(self._stacks.of(block))

    def _may_have_a_gradient(self, block: Block) -> bool:
        # What a pass releases was saved for it, as a loss's arrays are outside of any module.
        is_of_a_pass = block in self._passes.of or self._passes.during(block.died)
        return not is_of_a_pass and self._made(block).activity != FORWARD

    def _part(self, block: Block, moment: int, lasting: Mapping[int, int]) -> PeakPart:
        stack, current = self._stacks.of(block), self._passes.of.get(block)
        if current is None and not stack:
            return _UNKNOWN
        if current is None:
            part = self._made(block)
            role = roles.of_the_job(block, moment, self._past, self._passes, self._made)
            part = attrs.evolve(part, role="temporaries" if part.activity == BACKWARD else role)
        elif block in self._by_autograd:
            forward = self._passes.forward_of(block, lambda b: self._made(b).operation)
            part = attrs.evolve(
                self._of_backward(current.call, roles.of_backward(block, current, lasting)),
                **self._belonging_to(forward),
            )
        else:
            is_saved = self._made(block).activity == FORWARD and self._passes.is_saved(block)
            part = attrs.evolve(
                self._origin(stack, current.call),
                role="activations" if is_saved else "temporaries",
                activity=BACKWARD,
                **self._belonging_to(block),
            )
        return part

    @cached_property
    def _by_autograd(self) -> set[Block]:
        return {block for each in self._passes.all for block in each.own}

    def _of_backward(self, call: Stack, role: PartRole) -> PeakPart:
        return attrs.evolve(self._origin(call), role=role, activity=BACKWARD, operation=None)

    def _belonging_to(self, block: Block | None) -> dict[str, Any]:
        if block is None:
            return {}
        # A checkpoint's second run lacks the calls that led to it, which name the outer modules.
        if block in self._passes.of:
            block = self._first_runs.get(_inside_checkpoint(self._stacks.of(block)), block)
        part = self._made(block)
        return {"module": part.module, "operation": part.operation}

    @cached_property
    def _first_runs(self) -> dict[Stack, Block]:
        blocks = [block for block in self._past.blocks if block not in self._passes.of]
        by_stack = {id(self._stacks.of(block)): block for block in blocks[-_MOST_SEARCHED:]}
        found = {_inside_checkpoint(self._stacks.of(block)): block for block in by_stack.values()}
        found.pop((), None)
        return found

    def _inferred(self, parts: Mapping[Block, PeakPart]) -> dict[Block, PeakPart]:
        """For blocks older than the history and without a stack, going by the others' sizes."""
        unknown: dict[int, list[Block]] = defaultdict(list)
        known: dict[int, list[PeakPart]] = defaultdict(list)
        for block, part in parts.items():
            if part is _UNKNOWN:
                unknown[block.requested] += [] if block.born else [block]
            else:
                known[block.requested].append(part)
        calls = [each.call for each in self._passes.all if each.call]
        call = calls[-1] if calls else self._backward_call
        found: dict[Block, PeakPart] = {}
        for size, blocks in unknown.items():
            found |= zip(blocks, self._lookalikes(known[size], call, len(blocks)), strict=False)
        return found

    def _lookalikes(self, known: list[PeakPart], call: Stack, count: int) -> Iterator[PeakPart]:
        by_role = Counter(part.role for part in known)
        if call:
            gradient = attrs.evolve(self._of_backward(call, "gradients"), sampled=True)
            yield from [gradient] * (by_role["parameters"] - by_role["gradients"])
        # A leak goes on while the history rests.
        kept = [p for p in known if p.role not in ("parameters", "gradients", "optimizer state")]
        if len(kept) >= _LEAST_LOOKALIKES and len({part.stack for part in kept}) == 1:
            yield from [attrs.evolve(kept[0], sampled=True)] * count


def _is_top(levels: Sequence[int], moment: int) -> bool:
    # An allocation may come with an entry for its segment.
    return levels[moment] >= max(levels[moment : moment + 3])


def _inside_checkpoint(stack: Stack) -> Stack:
    return tuple(takewhile(lambda call: not is_in(call, "torch/utils/checkpoint.py"), stack))
