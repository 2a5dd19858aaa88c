"""`stormlog.inspect()`, and asking another process for the same."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import attrs
import psutil

from stormlog._base.blocks import GAP, Block, to_text
from stormlog._base.display import Displayed
from stormlog._base.errors import StoppedError, StormlogError
from stormlog._base.text import printable
from stormlog._capture.escalation.answers import answer
from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._capture.escalation.leftovers import leftover_notes
from stormlog._capture.escalation.requests import Request
from stormlog._capture.gauge import read_now
from stormlog._capture.recorder import active
from stormlog._census import naming
from stormlog._census.census import Snapshot, Surveyor
from stormlog._model.change_blocks import change_blocks
from stormlog._model.contents import peak_of
from stormlog._model.format import converter
from stormlog._model.inventory import inventory_blocks
from stormlog._model.look_blocks import holder_blocks
from stormlog._model.looks import DEFAULT_ROWS, MOST_ROWS, Answer, Changes, HolderContents, Question
from stormlog._model.observations import Census, DeviceContents
from stormlog._model.peak import Peak
from stormlog._model.records import HOST
from stormlog._model.source import ipython
from stormlog._plugins.discovery import discover
from stormlog._process.host.process import read_memory
from stormlog._sampling.levels import levels_in

_ACCEPT_TIMEOUT_S = 3.0
_POLL_S = 0.05
_LONGEST_NAME = 2000


@attrs.frozen(kw_only=True, repr=False)
class Inventory(Displayed):
    """What fills one process's memory. Print it for a table."""

    pid: int
    devices: tuple[DeviceContents, ...]
    # What could not be measured and why, and what a notebook could let go of.
    notes: tuple[str, ...] = ()
    # What is inside the holder that was asked about. There are then no `devices`.
    holder: HolderContents | None = None
    # Since the last look at each device, or at that holder.
    changes: tuple[Changes, ...] = ()

    @property
    def peaks(self) -> tuple[Peak, ...]:
        """For each of `devices`, what it holds now, in the terms of a recording's peak."""
        return tuple(map(peak_of, self.devices))

    def blocks(self) -> Iterator[Block]:
        if self.holder:
            yield from holder_blocks(self.holder)
            for since in self.changes:
                yield from (*change_blocks(since), GAP)
        yield from inventory_blocks(self.devices, self.notes, self.changes)

    def __repr__(self) -> str:
        return to_text(self.blocks())

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = converter.unstructure(self)
        for device in data["devices"]:
            del device["parts"], device["traced_as"]
        return data | {"peaks": [peak.to_dict() for peak in self.peaks]}


def inspect(holder: str | None = None, *, top: int = DEFAULT_ROWS) -> Inventory:
    """Say what fills this process's memory, or list the `top` largest children of one `holder`.

    A holder is named as Stormlog prints it. Either look says what changed since the last like it.
    """
    question = _question(holder, top)
    inspectors, faults = inspectors_of(discover()), {}

    def failed(inspector: Any, reason: str) -> None:
        faults[inspectors[inspector]] = reason

    levels = levels_in(read_now())
    if memory := read_memory(os.getpid()):
        levels[HOST] = memory.rss_bytes

    def store(snapshot: Snapshot) -> Census:
        census = Census(devices=naming.contents(snapshot, levels))
        for recorder in active:
            recorder.sampler.emit(census)
        return census

    surveyor = Surveyor(inspectors=list(inspectors), failed=failed, job_waits=True)
    if active:
        surveyor = attrs.evolve(surveyor, origins=active[0].tracer.origins)
    try:
        found = answer(question, surveyor, time.sleep, store)
    except StoppedError as error:
        raise StormlogError(f"Cannot find out what holds memory: {error}.") from None
    if found.unknown:
        raise _unknown_name(found)
    notes = tuple(f"Plugin {name} failed on some objects: {why}" for name, why in faults.items())
    if ipython():
        notes += tuple(leftover_notes(found.devices))
    return _inventory(os.getpid(), attrs.evolve(found, notes=found.notes + notes))


def _question(holder: object, top: object) -> Question:
    name = holder.strip() if isinstance(holder, str) else ""
    if holder is not None and not 0 < len(name) <= _LONGEST_NAME:
        raise StormlogError(
            f"A holder is given by its name, as text of 1 to {_LONGEST_NAME:,} characters, such as"
            ' "trainer.history".'
        )
    if type(top) is not int or not 1 <= top <= MOST_ROWS:
        raise StormlogError(f"The number of children to list must be from 1 to {MOST_ROWS:,}.")
    return Question(holder=name or None, top=top)


def _inventory(pid: int, found: Answer) -> Inventory:
    return Inventory(
        pid=pid,
        devices=found.devices,
        notes=found.notes,
        holder=found.holder,
        changes=found.changes,
    )


def _unknown_name(found: Answer) -> StormlogError:
    near = f"The nearest names are: {'; '.join(found.near)}"
    hint = near if found.near else "Inspect with no name to list the largest holders."
    return StormlogError(printable(f"Cannot find that holder: {found.unknown}. {hint}"))


def ask(
    process: psutil.Process, timeout_s: float, holder: str | None = None, top: int = DEFAULT_ROWS
) -> Iterator[Inventory]:
    """The inventory of each recorded process among `process` and its descendants.

    With a `holder`, those that have nothing of that name are left out.
    """
    question = _question(holder, top)
    requests: dict[int, Request] = {}
    misses, is_found = [], False
    try:
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                owner = member.uids().real if os.name == "posix" else None
                requests[member.pid] = Request(member.pid)
                requests[member.pid].open(owner, question)
        for pid, found in _collect(dict(requests), process.pid, timeout_s):
            if found.unknown:
                misses.append(found)
            else:
                is_found = True
                yield _inventory(pid, found)
    except (OSError, psutil.Error) as error:
        raise StormlogError(f"Cannot ask process {process.pid}: {error}.") from None
    finally:
        for request in requests.values():
            request.close()
    if not is_found:
        raise _unknown_name(max(misses, key=lambda miss: len(miss.near)))


def _collect(
    waiting: dict[int, Request], root: int, timeout_s: float
) -> Iterator[tuple[int, Answer]]:
    started_s, answered = time.monotonic(), False
    while waiting and (waited_s := time.monotonic() - started_s) < timeout_s:
        time.sleep(_POLL_S)
        for pid, request in list(waiting.items()):
            if (result := request.result()) is not None:
                answered = True
                yield pid, _unanswered(result) if isinstance(result, str) else result
            elif psutil.pid_exists(pid) and (request.is_accepted or waited_s < _ACCEPT_TIMEOUT_S):
                continue
            del waiting[pid]
    for pid in waiting:
        answered = True
        yield pid, _unanswered(f"it did not answer within {timeout_s:g} s")
    if not answered:
        raise StormlogError(
            f"Neither process {root} nor any of its children answers. A job must run under"
            " `stormlog run` or `stormlog.record()`, without `--disable escalation`. It cannot"
            " answer while it is suspended, or inside one long call that holds the GIL. For a job"
            f" that was started without Stormlog, use `stormlog attach {root}`."
        )


def _unanswered(reason: str) -> Answer:
    note = f"Stormlog could not find out what holds this process's memory: {reason}."
    return Answer(notes=(note,))
