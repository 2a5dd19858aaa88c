"""Explain each new high of PyTorch's CUDA allocator from the allocator's own history."""

import math
from _thread import get_ident
from functools import partial
from pathlib import Path
from time import monotonic, time
from typing import Any

import attrs

from stormlog.plugin import (
    Budget,
    Flag,
    FrameworkCollector,
    StormlogError,
    Unmeasured,
    calls_of,
    spawn,
)
from stormlog.torch import _snapshots
from stormlog.torch._history_switch import switch_of

# For all devices together. An allocation makes three entries, and its stack takes up to 2 KB.
_ENTRIES = 30_000
# Of a history that the job keeps itself.
_MOST_ENTRIES_READ = 300_000
# What taking its stack adds to an allocation.
_ALLOCATION_S = 3e-6
# How long it stays on after a new high, whatever the job's pace.
_EAGER_S = 2.0
_HIGHER, _MUCH_HIGHER, _FOUND = 1.01, 1.25, 0.9
_FOR_LOOKS_S = 4.0
# A high that has left the history, or came while that was off, may come again.
_ATTEMPTS, _AGAIN_S = 3, 0.7
# What a look in the job itself may make, without starting the job's garbage collection.
_CONTAINERS = 10 * _ENTRIES
_LONGEST_S, _FAILED_WAIT_S, _LAST_WAIT_S = 20.0, 2.0, 0.8


@attrs.define
class _Device:
    allocations: int
    ooms: int
    highest_bytes: int = 0
    # The level of the latest high, and how many more looks it is worth.
    wanted_bytes: int = 0
    attempts: int = 0
    # A request has failed since the last look.
    has_failed: bool = False
    stored_bytes: int = 0


class History(FrameworkCollector):
    """It stays on in a job that allocates slowly enough, and in others only around a new high."""

    module_name, measures = "torch", "the lines behind PyTorch's peak on the GPU"
    traces = True

    def __init__(self) -> None:
        self._devices: dict[int, _Device] = {}
        self._always = Budget(initial_s=0.5, share=0.007)
        self._around_highs = Budget(initial_s=2.0, share=0.003)
        self._for_looks = Budget(initial_s=_FOR_LOOKS_S, share=0.003)
        self._allocations = 0
        self._high_s = self._due_s = -math.inf
        self._looking: Flag | None = None
        self._backward_call: tuple[tuple[str, int, str], ...] = ()
        self._is_on, self._is_eager, self._is_ending = True, False, False

    def is_started(self, torch: Any) -> bool:
        return bool(self._devices)

    def attach(self, torch: Any) -> None:
        self._thread, self._switch = get_ident(), switch_of(torch)
        self.undo.callback(self._finish, torch)
        self._switch.wish(self, _ENTRIES)

    def see(self, index: int, stats: Any) -> None:
        """Take in a reading of the allocator, on any thread. The job may reset its mark next."""
        count, ooms = stats["allocation"]["all"]["allocated"], stats["num_ooms"]
        device = self._devices.setdefault(index, _Device(count, 0))
        self._allocations += max(count - device.allocations, 0)
        device.highest_bytes = max(device.highest_bytes, stats["allocated_bytes"]["all"]["peak"])
        device.has_failed |= ooms > device.ooms
        if device.highest_bytes > _HIGHER * device.wanted_bytes or ooms > device.ooms:
            device.wanted_bytes, device.attempts = device.highest_bytes, _ATTEMPTS
            self._high_s, self._due_s = monotonic(), -math.inf
        device.allocations, device.ooms = count, ooms

    def read(self, torch: Any) -> None:
        if not torch.cuda.is_initialized():
            return
        if self._is_idle:
            is_due, was_on = self._is_due(), self._is_on
            # To switch it off empties it, so that waits for the look.
            if not (is_due and was_on):
                self._is_on = self._is_affordable()
                self._switch.wish(self, self._is_on * _ENTRIES // max(len(self._devices), 1))
            if is_due:
                self._start_a_look(torch, is_last=False, was_on=was_on)
        if self._is_on:
            self._note_backward_call()

    @property
    def _is_idle(self) -> bool:
        return self._looking is None or self._looking.is_set

    def _is_due(self) -> bool:
        """Slow growth leaves half of the budget for a leap or a failure."""
        if not any(each.attempts for each in self._devices.values()):
            return False
        is_news = any(
            each.has_failed or each.wanted_bytes > _MUCH_HIGHER * each.stored_bytes
            for each in self._devices.values()
        )
        # Memory doubles only a few times, so that is worth a debt.
        has_doubled = any(e.wanted_bytes > 2 * e.stored_bytes for e in self._devices.values())
        reserve_s = -2 * _FOR_LOOKS_S if has_doubled else 0 if is_news else _FOR_LOOKS_S / 2
        return monotonic() > self._due_s and self._for_looks.credit_s > reserve_s

    def _is_affordable(self) -> bool:
        cost_s, self._allocations = self._allocations * _ALLOCATION_S, 0
        credit_s = self._always.credit_s
        if self._is_eager:
            self._around_highs.charge(cost_s)
        # What was not spent is no debt, so that the history is back as soon as the job slows down.
        is_spent = self._is_on and not self._is_eager
        self._always.charge(cost_s if is_spent else min(cost_s, max(credit_s, 0)))
        is_recent = monotonic() < self._high_s + _EAGER_S
        self._is_eager = cost_s >= credit_s and is_recent and self._around_highs.credit_s > 0
        return cost_s < credit_s or self._is_eager

    def _note_backward_call(self) -> None:
        """A `backward()` that is given its first gradient leaves no stack in the history."""
        calls = calls_of(self._thread)
        if any(call.code.co_name == "_engine_run_backward" for call in calls[:1]):
            stack = ((c.code.co_filename, c.line or 0, c.code.co_name) for c in calls)
            self._backward_call = tuple(stack)

    def _start_a_look(self, torch: Any, *, is_last: bool, was_on: bool) -> None:
        wanted = {index: each for index, each in self._devices.items() if each.attempts}
        if not (wanted and _snapshots.is_possible(torch)):
            return
        self._due_s = monotonic() + _AGAIN_S
        has_stacks = was_on or bool(self._switch.jobs_entries)
        look = partial(self._look, torch, wanted, is_last=is_last, has_stacks=has_stacks)
        try:
            self._looking = spawn(
                self.needed_for(self.measures).wrap(look), self._failed, _CONTAINERS
            )
        except RuntimeError:  # no thread starts while Python exits
            if is_last:
                look()

    def _look(
        self, torch: Any, wanted: dict[int, _Device], *, is_last: bool, has_stacks: bool
    ) -> None:
        from stormlog.plugin import moments_in  # not at the top: few jobs have a GPU

        started_s = monotonic()
        failed = {index for index, device in wanted.items() if device.has_failed}
        for device in wanted.values():
            device.attempts, device.has_failed = device.attempts - 1, False
        try:
            found = _snapshots.with_snapshot(
                torch,
                lambda snapshot: {i: moments_in(snapshot, i, self._backward_call) for i in wanted},
                longest_s=_LONGEST_S,
                most_entries=_MOST_ENTRIES_READ,
                is_slow=not is_last,
            )
        finally:
            self._for_looks.charge(monotonic() - started_s)
        for index, device in wanted.items():
            highest, *others = found[index]
            if is_higher := highest.bytes > device.stored_bytes:
                self._store(index, highest)
            for moment in others:
                if index in failed if moment.request else is_higher:
                    self._store(index, moment, is_runner_up=not moment.request)
            # Otherwise the high is looked for again, now that the history may be back.
            if has_stacks:
                device.stored_bytes = max(highest.bytes, device.stored_bytes)
                if self._high_s < started_s and highest.bytes >= _FOUND * device.wanted_bytes:
                    device.attempts = 0

    def _store(self, index: int, moment: Any, **fields: Any) -> None:
        fields |= {"running": moment.running, "request": moment.request}
        ago_s = max(time() - moment.unix_s, 0) if moment.unix_s else 0.0
        self.sink.trace(f"cuda:{index}", moment.bytes, moment.parts, ago_s=ago_s, **fields)

    def _failed(self, error: BaseException) -> None:
        reason = str(error) if isinstance(error, StormlogError) else type(error).__name__
        self.sink.declare(Unmeasured(what=self.measures, reason=reason))

    def failed(self, error: BaseException) -> None:
        self._is_ending = True

    def out_of_memory(self, folder: Path) -> None:
        """A job that has caught the error is not kept waiting: the next sample will see it."""
        if self._is_ending and self.module:
            with self.needed_for(self.measures):
                self._catch_up(self.module, _FAILED_WAIT_S)

    def _catch_up(self, torch: Any, longest_s: float) -> None:
        until_s = monotonic() + longest_s
        if _snapshots.is_possible(torch):
            for index, stats in _snapshots.statistics(torch, 0.1).items():
                if stats and (stats["allocation"]["all"]["allocated"] or stats["num_ooms"]):
                    self.see(index, stats)
        if self._looking is None or self._looking.wait(longest_s):
            self._start_a_look(torch, is_last=True, was_on=self._is_on)
        if self._looking:
            self._looking.wait(until_s - monotonic())

    def _finish(self, torch: Any) -> None:
        # In a fork, the thread that keeps it on is not there.
        if self.module:
            self._catch_up(torch, _LAST_WAIT_S)
            self._switch.wish(self, 0)
