"""Put one GPU's rows on a steady clock. nvidia-smi prints local time, and names no zone."""

import itertools
from datetime import datetime, timezone
from typing import Any

import attrs
import numpy as np

from stormlog._base.text import duration

_HOUR_S = 3600
# When some country changes its clocks: the months, and the hours that it is just before.
_CHANGE_MONTHS, _CHANGE_HOURS = (3, 4, 9, 10, 11), (0, 1, 2, 3, 4, 22, 23)
# With rows further apart than this, a few missing ones would look like a change of the clocks.
_SLOWEST_S = 900
# With more steps back than this, the rows are in no order.
_MOST_STEPS = 100


@attrs.frozen
class Steady:
    unix_s: Any
    # For each row, which of several logs of the same hours it is from.
    logs: Any
    notes: list[str]


def steady(unix_s: Any, levels: Any, *, is_local: bool) -> Steady:
    """Where time runs backwards, either the clock was set or the rows are out of order."""
    gaps_s = np.diff(unix_s)
    if (gaps_s < 0).sum() > 3 * (gaps_s > 0).sum():
        turned = steady(unix_s[::-1], levels[::-1], is_local=is_local)
        return Steady(turned.unix_s[::-1], turned.logs[::-1], turned.notes)
    times_s, logs, notes = unix_s.copy(), np.zeros(len(unix_s), int), list[str]()
    usual_s = float(np.median(gaps_s[gaps_s > 0])) if (gaps_s > 0).any() else 0.0
    back = gaps_s < -max(usual_s, 1)
    if back.sum() > min(_MOST_STEPS, 1 + len(gaps_s) / 10):
        return Steady(times_s, logs, notes)

    may_change = is_local and 0 < usual_s <= _SLOWEST_S
    an_hour = may_change & (abs(abs(gaps_s - usual_s) - _HOUR_S) <= max(usual_s / 2, 5))
    jumps = (np.flatnonzero(an_hour) + 1).tolist()
    changes = [row for row in jumps if _is_time_to_change(unix_s[row - 1], usual_s)]
    for row in changes:
        is_spring = gaps_s[row - 1] > 0
        times_s[row:] += -_HOUR_S if is_spring else _HOUR_S
        why = f"{'starts' if is_spring else 'ends'}. The times after that are corrected"
        notes.append(f"After {_shown(unix_s[row - 1])}, daylight saving time {why}.")

    steps = [row for row in (np.flatnonzero(back) + 1).tolist() if row not in changes]
    for row, end in itertools.pairwise([*steps, len(times_s)]):
        earlier = np.flatnonzero(logs[:row] == logs[row - 1])
        if _fits_in(times_s[row:end], levels[row:end], times_s[earlier], levels[earlier], usual_s):
            continue
        step_s, after = times_s[row - 1] + usual_s - times_s[row], _shown(unix_s[row - 1])
        if step_s > 0.9 * np.ptp(times_s[earlier]) and _jumps(levels, row):
            logs[row:] += 1
            notes.append(f"After {after}, another log of the same hours begins, shown apart.")
        else:
            times_s[row:] += step_s
            notes.append(
                f"After {after}, its clock is set back by {duration(step_s)}. The times after that"
                " are corrected."
            )
    return Steady(times_s, logs, notes)


def _is_time_to_change(last_s: float, usual_s: float) -> bool:
    """Whether the clocks could have been changed before the next row was due."""
    hour_s = (last_s // _HOUR_S + 1) * _HOUR_S
    hour = datetime.fromtimestamp(min(hour_s, 2**37), timezone.utc)
    is_due = hour_s - last_s <= usual_s + max(usual_s / 2, 5)
    return is_due and hour.month in _CHANGE_MONTHS and hour.hour in _CHANGE_HOURS


def _fits_in(times_s: Any, levels: Any, known_s: Any, known_levels: Any, usual_s: float) -> bool:
    """Whether these rows only repeat known ones, or fall where there are none."""
    order = known_s.argsort()
    known_s, known_levels = known_s[order], known_levels[order]
    nearest = ((known_s[:-1] + known_s[1:]) / 2).searchsorted(times_s)
    apart_s = abs(known_s[nearest] - times_s)
    repeats = (apart_s == 0) & np.isclose(known_levels[nearest], levels, 0, equal_nan=True)
    # Two logs that follow each other may share a moment.
    return bool(((apart_s < 0.75 * usual_s) & ~repeats).sum() <= 1)


def _jumps(levels: Any, row: int) -> bool:
    """A device does not notice that the clock was set, so its level goes on as before."""
    moves = np.nan_to_num(abs(np.diff(levels[max(row - 100, 0) : row + 1])))
    return bool(moves[-1] > 2 * moves[:-1].max(initial=0))


def _shown(unix_s: float) -> str:
    return str(np.datetime64(int(unix_s), "s")).replace("T", " ")
