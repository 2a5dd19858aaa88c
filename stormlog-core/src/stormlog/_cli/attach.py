"""`stormlog attach`."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import attrs
import psutil
import typer

from stormlog._analysis.accept import rules
from stormlog._analysis.leak.analyzer import findings_in
from stormlog._analysis.report import Report, build_report
from stormlog._base.blocks import GAP, Block, line
from stormlog._base.errors import StormlogError
from stormlog._base.text import MIB, size
from stormlog._capture.attach.attachment import Attachment
from stormlog._capture.attach.targets import Refusal, own_processes, targets_among
from stormlog._capture.attached import find_process, is_alive, start_watching, stop_watching
from stormlog._capture.inspection import Inventory, ask
from stormlog._capture.watcher import Watcher, WatchOptions
from stormlog._cli.progress import progress
from stormlog._cli.run import Disable, Interval, MaxDisk, Output
from stormlog._cli.settings import plugins_without
from stormlog._model.events import Unmeasured
from stormlog._model.observations import DeviceContents
from stormlog._plugins.discovery import ESCALATION, disabled_names
from stormlog._plugins.load import load
from stormlog._process.notices import notice
from stormlog._reports.layout import summary_blocks
from stormlog._reports.terminal import print_blocks
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, check_interval
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.retention.cap import cap_bytes

# With no answer it leaves after the first, or after the second while memory creeps up.
_USUAL_S, _LONGEST_S = 60.0, 180.0
_CREEPING_BYTES = 4 * MIB
_JUDGE_EVERY_S, _POLL_S = 2.0, 0.1
# An answer must stand this long. A briefer rise may be one tooth of a saw.
_LASTING_S = 6.0
_INVENTORY_S = 60.0
# For getting in and out, beyond the time of the look itself.
_SPARE_S = 600.0
_MOST_PROCESSES, _MOST_INVENTORIES = 32, 4


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The process, with its children.")],
    output: Output = None,
    duration: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long to record. By default, until a leak is explained, and for one to three"
            " minutes at most.",
        ),
    ] = None,
    interval: Interval = DEFAULT_INTERVAL_S,
    disable: Disable = None,
    max_disk: MaxDisk = None,
) -> None:
    """Look inside a running job for what leaks and what fills its memory, then leave it running."""
    if duration is not None and not (math.isfinite(duration) and duration > 0):
        raise StormlogError(f"The duration must be a positive number of seconds, not {duration:g}.")
    process = find_process(pid)
    pid, members = process.pid, own_processes(process)
    check_interval(interval)
    options, plugins = WatchOptions(cap_bytes(max_disk)), plugins_without(disable or [])
    accepted, folder = rules(()), claim(output, f"pid{pid}")
    watcher = start_watching(process, folder, interval, plugins, options)
    settings, inventories = watcher.recorder_settings(disable or []), []
    attachment = Attachment(settings, (duration or _LONGEST_S) + _SPARE_S)
    may_search = ESCALATION not in disabled_names(disable or [])
    with suppress(KeyboardInterrupt), attachment:
        how_it_went = _enter(attachment, watcher, process, members)
        # The first Ctrl+C ends the wait, and a second the look at what fills memory.
        with suppress(KeyboardInterrupt):
            notice(how_it_went)
            with progress(f"Recording process {pid}"):
                if duration:
                    _wait(process, duration)
                else:
                    _wait_for_an_answer(process, folder.path, attachment if may_search else None)
        if may_search:
            with progress("Counting what fills its memory"):
                inventories = _inventories(process, attachment)
        if replaced := [target.pid for target in attachment.replaced()]:
            reason = "another program was started in its place, which ended the recorder"
            what = f"the later holders and lines of {_named(replaced)}"
            watcher.sampler.emit(Unmeasured(what=what, reason=reason))
    outcome = stop_watching(watcher, process)
    print_blocks(_inventory_blocks(inventories, attachment.own_bytes))
    report = build_report(load(folder.path), plugins, accepted=accepted)
    print_blocks(summary_blocks(_to_show(report, inventories, attachment), folder.path))
    if not outcome.ended:
        notice(f"left process {pid}, which goes on running.")


def _to_show(report: Report, inventories: list[Inventory], attachment: Attachment) -> Report:
    notes = list(report.notes)
    if own_bytes := sum(attachment.own_bytes.values()):
        notes.insert(0, f"The job's figures include about {size(own_bytes)} that Stormlog added.")
    # An inventory has said what fills memory.
    if any(inventory.devices for inventory in inventories):
        report = attrs.evolve(report, peak=None, peaks=[])
    return attrs.evolve(report, notes=notes)


def _enter(
    attachment: Attachment, watcher: Watcher, process: psutil.Process, members: list[psutil.Process]
) -> str:
    """Returns the notice of how it went."""
    pid = process.pid
    try:
        targets = targets_among(members)
        if len(targets) > _MOST_PROCESSES:
            notice(f"attaching to the largest {_MOST_PROCESSES} of {len(targets)} processes.")
        with progress(f"Attaching to process {pid}"):
            refusals = attachment.enter(targets[:_MOST_PROCESSES])
    except Refusal as refusal:
        refusals = {pid: refusal}
    if not is_alive(process):
        return f"process {pid} ended while Stormlog was attaching."
    for text in dict.fromkeys(map(str, refusals.values())):
        pids = [each for each, refusal in refusals.items() if str(refusal) == text]
        notice(f"cannot attach to {_named(pids)}: {text}")
        what, reason = f"the holders and lines of {_named(pids)}", refusals[pids[0]].cause
        watcher.sampler.emit(Unmeasured(what=what, reason=f"Stormlog could not attach: {reason}"))
    doing = f"watching process {pid} from outside instead"
    if attachment.recorded:
        doing = f"attached to {_named([target.pid for target in attachment.recorded])}"
    return f"{doing}. Ctrl+C stops early, and leaves the job running."


def _named(pids: list[int]) -> str:
    return f"{'process' if len(pids) == 1 else 'processes'} {', '.join(map(str, sorted(pids)))}"


def _wait(process: psutil.Process, seconds: float) -> bool:
    """Says whether the job is still running."""
    until_s = time.monotonic() + seconds
    while is_alive(process) and (left_s := until_s - time.monotonic()) > 0:
        time.sleep(min(left_s, _POLL_S))
    return is_alive(process)


def _wait_for_an_answer(
    process: psutil.Process, folder: Path, searching: Attachment | None
) -> None:
    started_s, first_bytes = time.monotonic(), _resident_bytes(process)
    answered_s = math.inf
    while _wait(process, _JUDGE_EVERY_S):
        now_s, is_inside = time.monotonic(), bool(searching and searching.is_inside())
        answered_s = min(answered_s, now_s) if _is_answered(folder, is_inside) else math.inf
        is_creeping = _resident_bytes(process) > first_bytes + _CREEPING_BYTES
        longest_s = _LONGEST_S if is_creeping else _USUAL_S
        if now_s >= min(answered_s + _LASTING_S, started_s + longest_s):
            return


def _is_answered(folder: Path, is_inside: bool) -> bool:
    """From outside, that memory leaks is all that there is to learn."""
    with suppress(StormlogError, OSError):
        leaks = findings_in(load(folder))
        largest = max(leaks, key=lambda leak: leak.bytes or 0, default=None)
        return bool(largest and (largest.location or not is_inside))
    return False


def _resident_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(StormlogError):
        for member in own_processes(process):
            with suppress(psutil.Error):
                total += member.memory_info().rss
    return total


def _inventories(process: psutil.Process, attachment: Attachment) -> list[Inventory]:
    until_s = time.monotonic() + _INVENTORY_S
    while is_alive(process) and attachment.is_inside():
        try:
            return list(ask(process, _INVENTORY_S))
        except StormlogError as error:
            # A recorder does not answer while it searches.
            if time.monotonic() > until_s:
                notice(f"cannot say what fills its memory. {error}")
                break
            time.sleep(_POLL_S)
    return []


def _without_own_garbage(contents: DeviceContents, own_bytes: int) -> DeviceContents:
    """An idle job never collects what our imports have left."""
    holders = (h for h in contents.holders if not h.garbage or h.bytes > own_bytes)
    return attrs.evolve(contents, holders=tuple(holders))


def _inventory_blocks(inventories: list[Inventory], own_bytes: Mapping[int, int]) -> list[Block]:
    def used_bytes(inventory: Inventory) -> int:
        return sum(device.used_bytes or 0 for device in inventory.devices)

    blocks: list[Block] = []
    for inventory in sorted(inventories, key=used_bytes, reverse=True)[:_MOST_INVENTORIES]:
        blocks += [GAP, line(f"What fills process {inventory.pid} now", "title")]
        own = own_bytes.get(inventory.pid, 0)
        devices = tuple(_without_own_garbage(each, own) for each in inventory.devices)
        blocks += attrs.evolve(inventory, devices=devices, changes=()).blocks()
    if (rest := len(inventories) - _MOST_INVENTORIES) > 0:
        blocks.append(line(f"and {rest} smaller, which the recording has too", "dim"))
    return blocks
