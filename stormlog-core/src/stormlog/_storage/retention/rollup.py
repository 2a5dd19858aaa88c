"""Make old samples and events smaller. What is kept was measured, and keeps its own time."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from io import BytesIO
from itertools import groupby

import attrs

from stormlog._model.events import (
    Advice,
    Collective,
    DeviceSeen,
    Ended,
    Failure,
    Joined,
    PluginFault,
    ProcessGone,
    ProcessSeen,
    RankEnded,
    Settings,
    TechniqueSeen,
)
from stormlog._model.format import Closed, SeriesDeclared
from stormlog._model.observations import Census, Forecast, OutOfMemory, Search, Unfreed, Unused
from stormlog._model.peak import PartSeen, PeakTraced, RunnerUpTraced
from stormlog._model.scratch import Scratch
from stormlog._storage import segments, totals
from stormlog._storage.segments import Fields, Row, parse_rows

_MOST_WINDOWS = 2048
_NARROWEST_S = 0.25
# Its declaration and its few rows take about a quarter of this.
_BYTES_PER_ENDED_SERIES = 1200
_FEWEST_ENDED_SERIES = 64

_PART_OF_A_PEAK = "part of a peak"
# Other records mean nothing without these.
_STRUCTURE = {
    *(cls.kind for cls in (Advice, SeriesDeclared, ProcessSeen, DeviceSeen, Joined, Ended, Closed)),
    _PART_OF_A_PEAK,
}
EVIDENCE = {
    *(cls.kind for cls in (Failure, OutOfMemory, RankEnded, ProcessGone, PluginFault)),
    *(cls.kind for cls in (Search, Census, Forecast, PeakTraced, PartSeen, Scratch, Collective)),
    *(cls.kind for cls in (RunnerUpTraced, Settings, TechniqueSeen, Unfreed, Unused)),
}
_TRACES = PeakTraced.kind, RunnerUpTraced.kind
# So many of a kind stay whatever their size: the first and the last, and as many more of evidence.
_FEWEST_EVENTS = 2
_FEWEST_EVIDENCE = 8


@attrs.frozen(kw_only=True)
class Samples:
    # As text, which takes a tenth of the memory of rows.
    kept: bytes
    dropped: int
    window_s: float
    # The series of which nothing is left.
    given_up: set[int]


def roll_samples(source: Iterable[Row], end_s: float, room: float, forget_s: float) -> Samples:
    """The windows are as narrow as `room` bytes allow. After `forget_s` a silent series is over."""
    # Powers of two nest, so a roll-up can be rolled up again with no loss of lows or peaks.
    window_s = 2.0 ** math.ceil(math.log2(max(end_s / _MOST_WINDOWS, _NARROWEST_S)))
    kept, count = _extremes(source, window_s)
    # Other jobs' processes come and go without end, and each is a series.
    ended = _ended_series(kept, end_s - 3 * forget_s)
    given_up = set(ended[max(int(room // _BYTES_PER_ENDED_SERIES), _FEWEST_ENDED_SERIES) :])
    if given_up:
        kept = _text(row for row in parse_rows(BytesIO(kept)) if row[1] not in given_up)
    while len(kept) > room and window_s < end_s:
        window_s *= 2
        kept, _ = _extremes(parse_rows(BytesIO(kept)), window_s)
    dropped = count - kept.count(b"\n")
    return Samples(kept=kept, dropped=dropped, window_s=window_s, given_up=given_up)


def _text(source: Iterable[Row]) -> bytes:
    return segments.joined(row[3] for row in source)


def _extremes(source: Iterable[Row], window_s: float) -> tuple[bytes, int]:
    """Each series' first row, and each window's low, peak and last. Also how many there were.

    A value holds until the next, so the row after a peak stays too. So does every series' value at
    the moment of another's highest peak, for the figures at the peak to add up.
    """
    kept = BytesIO()
    windows: dict[int, list[Row]] = {}  # low, peak, after the peak, last
    current: dict[int, Row] = {}
    highest: dict[int, float] = {}
    firsts: list[Row] = []
    at_highest: dict[int, tuple[Row, ...]] = {}
    rising: list[int] = []
    count, ends_s, risen_s = 0, -math.inf, 0.0
    for count, row in enumerate(source, 1):  # noqa: B007 - returned
        time_s, series, value, _ = row
        if rising and time_s != risen_s:
            at_highest.update(dict.fromkeys(rising, tuple(current.values())))
            rising.clear()
        if time_s >= ends_s:
            kept.write(_text(_in_order(windows.values())))
            current = {number: window[3] for number, window in windows.items()}
            windows, ends_s = {}, (time_s // window_s + 1) * window_s
        current[series] = row
        window = windows.get(series)
        if window is None:
            windows[series] = [row, row, row, row]
        else:
            if value < window[0][2]:
                window[0] = row
            if value > window[1][2]:
                window[1] = window[2] = row
            elif window[2] is window[1]:
                window[2] = row
            window[3] = row
        if series not in highest:
            highest[series] = value
            firsts.append(row)
        elif value > highest[series]:
            highest[series], risen_s = value, time_s
            rising.append(series)
    kept.write(_text(_in_order(windows.values())))
    kept.seek(0)
    merged = heapq.merge(parse_rows(kept), _in_order((firsts, *at_highest.values())))
    return _text(row for row, _ in groupby(merged)), count


def _in_order(groups: Iterable[Iterable[Row]]) -> list[Row]:
    return sorted({row for group in groups for row in group})


def _ended_series(kept: bytes, by_s: float) -> list[int]:
    """Largest first."""
    last_s, peaks = {}, defaultdict[int, float](float)
    for time_s, series, value, _ in parse_rows(BytesIO(kept)):
        last_s[series], peaks[series] = time_s, max(peaks[series], value)
    return sorted((s for s in last_s if last_s[s] < by_s), key=lambda series: -peaks[series])


def roll_events(source: Iterable[Fields], room_bytes: float) -> tuple[list[bytes], Counter[str]]:
    """Add up the events that are totals, and then drop the middles of the bulkiest kinds."""
    groups: dict[tuple[str, str], list[tuple[Fields, bytes]]] = defaultdict(list)
    events = list(totals.added_up(source))
    needed = _parts_of_the_highest(events)
    for fields in events:
        is_needed = fields["kind"] == PartSeen.kind and fields.get("id") in needed
        kind = _PART_OF_A_PEAK if is_needed else fields["kind"]
        groups[kind, str(fields.get("plugin"))].append((fields, segments.encoded(fields)))
    sizes = {key: sum(len(line) for _, line in group) for key, group in groups.items()}
    open_to_it = {key for key in groups if key[0] not in _STRUCTURE | totals.KINDS.keys()}
    dropped: Counter[str] = Counter()
    while open_to_it and sum(sizes[key] for key in open_to_it) > room_bytes:
        # Evidence yields only when the rest is small beside it.
        key = max(open_to_it, key=lambda key: sizes[key] / (16 if key[0] in EVIDENCE else 1))
        group = _without_middle(groups[key], key[0])
        if len(group) == len(groups[key]):
            open_to_it.remove(key)
            continue
        dropped[key[0]] += len(groups[key]) - len(group)
        groups[key], sizes[key] = group, sum(len(line) for _, line in group)
    everything = (pair for group in groups.values() for pair in group)
    return [line for _, line in sorted(everything, key=lambda pair: pair[0]["time_s"])], dropped


def _parts_of_the_highest(events: list[Fields]) -> set[int]:
    traces = sorted((e for e in events if e["kind"] in _TRACES), key=lambda e: e["bytes"])
    highest = {(_contest(trace), bool(trace.get("request"))): trace for trace in traces}.values()
    sizes = {
        number
        for trace in highest
        for number, _ in (*trace["sizes"], trace.get("request") or (0, 0))
    }
    return sizes | {trace.get("running") or 0 for trace in highest}


def _contest(trace: Fields) -> str:
    """Of the traces that agree in this, the highest stays."""
    return f"{trace['device']} {trace['kind'] == RunnerUpTraced.kind and trace.get('running')}"


def _without_middle(group: list[tuple[Fields, bytes]], kind: str) -> list[tuple[Fields, bytes]]:
    edge = max(len(group) // 4, (_FEWEST_EVIDENCE if kind in EVIDENCE else _FEWEST_EVENTS) // 2)
    chosen = {*range(edge), *range(len(group) - edge, len(group))}
    levels = (
        (level, index, device)
        for index, (fields, _) in enumerate(group)
        for device, level in _levels(fields)
    )
    chosen.update({device: index for _, index, device in sorted(levels)}.values())
    return [pair for index, pair in enumerate(group) if index in chosen]


def _levels(fields: Fields) -> list[tuple[str, int]]:
    """Of the events that say what filled a device, the fullest must stay."""
    if fields["kind"] in _TRACES:
        return [(_contest(fields), fields["bytes"])]
    devices = fields["devices"] if fields["kind"] == Census.kind else ()
    return [(each["device"], each["used_bytes"] or sum(each["roles"].values())) for each in devices]
