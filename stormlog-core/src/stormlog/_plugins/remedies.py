"""Ask the plugins what could lower a peak, price each change, and put the best first."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations

import attrs

from stormlog._base.text import MIB
from stormlog._model.peak import Peak, Remedy
from stormlog._model.remedies import Change, Situation
from stormlog._model.unseen import completed
from stormlog._plugins.discovery import Plugin, discover

# What a saved byte is worth, by what else the change does.
_WORTH = {None: 1.0, "speed": 0.8, "results": 0.35}
_WORTH_IF_DRASTIC = 0.4
# A remedy for less is not worth its line.
_LEAST_SHARE, _LEAST_BYTES = 0.03, MIB
# An allocator cannot use quite all of its room.
_USABLE = 0.97
_MOST_TOGETHER, _MOST_COMBINED = 3, 8
_LONGEST_S = 30.0


def fits(situation: Situation, peak_bytes: int) -> bool:
    return situation.room_bytes is not None and peak_bytes <= _USABLE * situation.room_bytes


def with_remedies(
    peak: Peak, situation: Situation, plugins: Sequence[Plugin] | None = None
) -> Peak:
    """A rule's code runs as its change is priced, so that is guarded too."""
    situation = completed(situation)
    priced = [
        pair
        for plugin in (discover() if plugins is None else plugins)
        if "stormlog_remedies" in plugin.hooks
        for pair in plugin.attempt(partial(_priced, plugin, situation), _LONGEST_S) or ()
    ]
    priced.sort(key=lambda pair: _rank(*pair))
    need = situation.peak.bytes
    together: Sequence[Change] = ()
    if situation.is_short and not any(remedy.is_enough for _, remedy in priced):
        together = _enough_together(situation, [c for c, r in priced if r.saves_bytes is not None])
    least = max(_LEAST_SHARE * need, _LEAST_BYTES)
    return attrs.evolve(
        peak,
        remedies=tuple(
            remedy
            for change, remedy in priced
            if remedy.saves_bytes is None or remedy.saves_bytes >= least or change in together
        ),
        needs_at_least_bytes=need if situation.has_died else None,
        room_bytes=situation.room_bytes,
        enough_together=tuple(change.name for change in together),
    )


def _priced(plugin: Plugin, situation: Situation) -> list[tuple[Change, Remedy]]:
    changes = plugin.answers("stormlog_remedies", Change, situation=situation)
    return [(change, _remedy(change, situation)) for change in changes]


def _remedy(change: Change, situation: Situation) -> Remedy:
    is_measured = change.measured_bytes is not None
    after = situation.after([change]) if is_measured or change.replay else None
    return Remedy(
        name=change.name,
        advice=change.advice,
        location=change.location,
        saves_bytes=None if after is None else situation.peak.bytes - after,
        basis="measured" if is_measured else "computed",
        changes=change.changes,
        is_enough=fits(situation, after) if situation.is_short and after is not None else None,
    )


def _rank(change: Change, remedy: Remedy) -> tuple[bool, float, float]:
    """Of those that are enough, the one that costs least."""
    worth = _WORTH[change.changes] * (_WORTH_IF_DRASTIC if change.is_drastic else 1)
    saving = worth * (remedy.saves_bytes or 0)
    return not remedy.is_enough, -worth if remedy.is_enough else 0, -saving


def _enough_together(situation: Situation, changes: Sequence[Change]) -> Sequence[Change]:
    """The fewest, and of those the best."""
    groups = (
        group
        for count in range(2, _MOST_TOGETHER + 1)
        for group in combinations(changes[:_MOST_COMBINED], count)
    )
    return next((group for group in groups if fits(situation, situation.after(group))), ())
