"""Find the ranks whose memory differs from their peers', and from when."""

from collections.abc import Iterator

import attrs
import numpy as np

from stormlog._analysis.compilation.compilations import active_until_s
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.timelines.levels import Floats, highs
from stormlog._base.text import MIB, duration, size
from stormlog._model import series_names
from stormlog._model.recording import Recording, Timeline, grouped
from stormlog._model.records import HOST, Finding, Process

_WINDOWS = 400
_SHORTEST_WINDOW_S = 0.25
# A difference counts if it holds for this last share of the ranks' time together.
_LASTING_SHARE, _LEAST_LASTING_S = 0.1, 1.5
# Ranks save, evaluate and tidy up at different moments.
_TEARDOWN_S = 0.5
# In a long run, every window has a checkpoint. What a rank holds also shows in a glance this brief.
_GLANCE_S = 5.0
_LEAST_SHARE, _LEAST_BYTES = 0.1, 64 * MIB
_LARGE_SHARE, _LARGE_BYTES = 0.25, 256 * MIB
# A rank with half as much again of the host is often just the one that logs and saves.
_LARGE_HOST_SHARE, _LARGE_HOST_BYTES = 1.0, 1024 * MIB

_MORE = (
    "Look for what only this rank does: logging, evaluation, checkpoints, gathered results or"
    " longer samples. If ranks differ by design, as pipeline stages do, use --accept imbalance."
)
_LESS = "Check that this rank gets its share of the data and the model."


def imbalances(recording: Recording) -> Iterator[Finding]:
    def kind(process: Process) -> object:
        task = recording._places[process].task
        return process.restart, None if task in ("chief", "worker") else task

    for peers in grouped(recording._places, kind).values():
        for pick in (accelerator_level, host_level):
            # Of a rank that ran several programs in turn, the longest.
            timelines = sorted(filter(None, (pick(recording, p) for p in peers)), key=_span_s)
            by_rank = {t.process.rank: t for t in timelines if t.process}
            for same in grouped(by_rank.values(), lambda timeline: timeline.series.name).values():
                if len(same) > 1:
                    yield from _compared(recording, same)


def _span_s(timeline: Timeline) -> float:
    return float(timeline.times_s[-1] - timeline.times_s[0])


def accelerator_level(recording: Recording, process: Process) -> Timeline | None:
    for name in (series_names.ALLOCATED, series_names.DRIVER):
        found = [t for t in recording.timelines(name, process=process) if t.series.device != HOST]
        if found:
            return max(found, key=lambda timeline: timeline.peak)
    return None


def host_level(recording: Recording, process: Process) -> Timeline | None:
    names = (series_names.ANONYMOUS, series_names.RSS)
    return next(filter(None, (recording.timeline(n, process=process) for n in names)), None)


def _compared(recording: Recording, timelines: list[Timeline]) -> Iterator[Finding]:
    starts_s = np.array([timeline.times_s[0] for timeline in timelines])
    ends_s = np.array([_end_s(recording, timeline) for timeline in timelines])
    # While at least half of them, and two, were there.
    half = max((len(timelines) + 1) // 2, 2)
    start_s, end_s = np.sort(starts_s)[half - 1], np.sort(ends_s)[-half]
    if end_s - start_s < 2 * _LEAST_LASTING_S:
        return
    count = min(int((end_s - start_s) / _SHORTEST_WINDOW_S), _WINDOWS)
    edges_s = np.linspace(start_s, end_s, count + 1)
    is_absent = (edges_s[1:] < starts_s[:, None]) | (edges_s[:-1] > ends_s[:, None])

    def odd_ones(each: list[Floats]) -> list[Finding]:
        levels = np.where(is_absent, np.nan, each)
        levels[:, is_absent.all(axis=0)] = 0.0
        # Of two, the one with more is the odd one.
        usual = np.nanmin(levels, axis=0) if len(levels) == 2 else np.nanmedian(levels, axis=0)
        pairs = zip(timelines, levels, strict=True)
        judged = (
            _judged(timeline, own, usual, edges_s, len(levels) - 1) for timeline, own in pairs
        )
        return list(filter(None, judged))

    found = odd_ones([highs(timeline, edges_s) for timeline in timelines])
    if found and found[0].device == HOST and edges_s[1] - edges_s[0] > _GLANCE_S:
        glances_s = np.column_stack([edges_s[1:] - _GLANCE_S, edges_s[1:]]).ravel()
        lasting = {f.process for f in odd_ones([highs(t, glances_s)[::2] for t in timelines])}
        found = [finding for finding in found if finding.process in lasting]
    # Where most ranks differ from the middle one, there is no norm to differ from.
    if 2 * len(found) <= len(timelines):
        for same in grouped(found, lambda finding: finding.cause).values():
            yield _as_one(sorted(same, key=lambda finding: -(finding.bytes or 0)))


def _end_s(recording: Recording, timeline: Timeline) -> float:
    assert timeline.process
    return (
        float(min(active_until_s(recording, timeline.process), timeline.times_s[-1])) - _TEARDOWN_S
    )


def _judged(
    timeline: Timeline, own: Floats, usual: Floats, edges_s: Floats, peers: int
) -> Finding | None:
    present = ~np.isnan(own)
    excess, usual, times_s = (own - usual)[present], usual[present], edges_s[:-1][present]
    width_s = edges_s[1] - edges_s[0]
    tail = int(np.ceil(max(_LASTING_SHARE * len(excess), _LEAST_LASTING_S / width_s)))
    if len(excess) < 2 * tail:
        return None
    is_more = bool(np.median(excess[-tail:]) > 0)
    excess = excess if is_more else -excess
    level, lasting = float(np.median(usual[-tail:])), float(np.percentile(excess[-tail:], 20))
    if lasting < max(_LEAST_SHARE * level, _LEAST_BYTES):
        return None
    amount = float(np.median(excess[-tail:]))
    since_s = float(times_s[_parting(excess, amount)])
    device, process = timeline.series.device, timeline.process
    assert process
    share, least = (
        (_LARGE_HOST_SHARE, _LARGE_HOST_BYTES) if device == HOST else (_LARGE_SHARE, _LARGE_BYTES)
    )
    word = "more" if is_more else "less"
    held_bytes = level + (amount if is_more else -amount)
    when = "from the start" if since_s <= times_s[0] else f"from {duration(since_s)} on"
    return Finding(
        kind="imbalance",
        severity="medium" if is_more and amount >= max(share * level, least) else "low",
        title=f"Rank {process.rank} holds {size(amount)} {word} on {device} than its"
        f" peer{'s' * (peers > 1)}, {when}",
        cause=word,
        why=f"near the end it held {size(held_bytes)}, against {size(level)}"
        + (f" on the median of {peers + 1:,} ranks" if peers > 1 else ""),
        advice=_MORE if is_more else _LESS,
        process=process,
        device=device,
        bytes=int(amount),
        evidence={
            "series": timeline.series.name,
            "since_s": round(since_s, 1),
            "rank_bytes": int(held_bytes),
            "peers_bytes": int(level),
            "peers": peers,
        },
    )


def _parting(excess: Floats, amount: float) -> int:
    """The window in which the difference began: where a step was, or where a slope set out."""
    # One window in which the rank needed little, as between two epochs, is no new start.
    smooth = np.median([np.roll(excess, 1), excess, np.roll(excess, -1)], axis=0)
    smooth[[0, -1]] = excess[[0, -1]]
    near, far = (np.flatnonzero(smooth < share * amount) for share in (0.1, 0.5))
    if not len(near):
        return 0
    # A slope takes a quarter as long to reach a tenth as it does from there to a half.
    return max(int(near[-1] + 1 - (far[-1] - near[-1]) // 4), 0)


def _as_one(findings: list[Finding]) -> Finding:
    worst, *others = findings
    if others:
        ranks = [finding.process.rank for finding in others if finding.process]
        worst.evidence["similar_ranks"] = sorted(rank for rank in ranks if rank is not None)
        worst = attrs.evolve(worst, why=f"{worst.why}. Smaller difference: {ranks_named(ranks)}")
    return worst
