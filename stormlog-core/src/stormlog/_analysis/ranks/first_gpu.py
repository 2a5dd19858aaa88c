"""Find ranks that hold memory on another rank's GPU, which is nearly always the first."""

from collections.abc import Iterator

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._base.text import MIB, counted, size
from stormlog._model import series_names
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import HOST, Finding, Process

_HOLDINGS = (series_names.DRIVER, series_names.RESERVED, series_names.ALLOCATED)
_LEAST_BYTES = 32 * MIB
# More than the driver's own reserve.
_IDLE_BYTES = 1024 * MIB
_ADVICE = (
    "Choose each rank's GPU before anything touches CUDA, or give each rank its own"
    " CUDA_VISIBLE_DEVICES."
)


def crowded_gpus(recording: Recording) -> Iterator[Finding]:
    """One finding of each cause for the whole job, that of the worst host."""
    gpus = [hardware for hardware in hardware_of(recording) if hardware.name != HOST]
    hosts = grouped(gpus, lambda hardware: hardware.host).values()
    found = [finding for own in hosts for finding in _on_one_host(recording, own)]
    for same in grouped(found, lambda finding: finding.cause).values():
        worst = max(same, key=lambda finding: finding.bytes or 0)
        ranks = sorted({rank for finding in same for rank in finding.evidence["ranks"]})
        why = f"{worst.why}. {len(same):,} hosts have this" if len(same) > 1 else worst.why
        evidence = {**worst.evidence, "ranks": ranks, "hosts": len(same)}
        advice = " ".join([_ADVICE, *Advisor.of(recording).of_all_frameworks(worst.kind)])
        yield attrs.evolve(worst, why=why, advice=advice, evidence=evidence)


def _held(recording: Recording, gpu: Hardware) -> dict[Process, int]:
    held: dict[Process, int] = {}
    for timeline in gpu.timelines(*_HOLDINGS):
        process = timeline.process
        if process and process in recording._places and timeline.peak >= _LEAST_BYTES:
            held[process] = max(held.get(process, 0), int(timeline.peak))
    # Attempts take turns, and do not share.
    last = max((process.restart for process in held), default=0)
    return {process: amount for process, amount in held.items() if process.restart == last}


def _on_one_host(recording: Recording, gpus: list[Hardware]) -> Iterator[Finding]:
    holdings = {gpu: _held(recording, gpu) for gpu in gpus}
    have_own = {next(iter(held)) for held in holdings.values() if len(held) == 1}
    idle = [
        gpu
        for gpu in gpus
        if not holdings[gpu]
        and (used := gpu.timeline(series_names.USED))
        and used.peak < _IDLE_BYTES
    ]
    for gpu, held in holdings.items():
        if len({process.rank for process in held}) < 2:
            continue
        # Where every rank spreads over every GPU, none has one of its own.
        if strays := {process: amount for process, amount in held.items() if process in have_own}:
            why = "each has a GPU of its own, and touched this one before choosing that"
            yield _finding(gpu, strays, "stray_context", why)
        elif idle and sum(map(bool, holdings.values())) == 1:
            why = f"they all work on this GPU, while {counted(len(idle), 'other')} stood idle"
            yield _finding(gpu, held, "one_gpu_for_all", why)


def _finding(gpu: Hardware, held: dict[Process, int], cause: str, why: str) -> Finding:
    total, ranks = sum(held.values()), [process.rank for process in held]
    return Finding(
        kind="crowded_gpu",
        severity="medium",
        title=f"{ranks_named(ranks).capitalize()} hold{'s' * (len(held) == 1)} up to {size(total)}"
        f" on {gpu.name} of {gpu.host}",
        cause=cause,
        why=why,
        device=gpu.name,
        bytes=total,
        evidence={"ranks": ranks, "bytes_by_rank": {str(p.rank): n for p, n in held.items()}},
    )
