"""Add up the events that are totals, such as the runs of a phase."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from stormlog._model.events import PhaseRuns
from stormlog._model.format import Dropped, Pooled, RolledUp
from stormlog._model.recording import grouped
from stormlog._storage.segments import Fields

# A job that names each step's phase after the step has no totals worth the name.
_MOST_TOTALS = 256
_OTHER_PHASES = ["other phases"]


def total_of(events: Sequence[Fields]) -> Fields:
    """One event that stands for all of these, which are of one kind, at the time of the last."""
    _, add = KINDS[events[-1]["kind"]]
    return events[-1] | add(events) | {"count": sum(event["count"] for event in events)}


def _add_phases(events: Sequence[Fields]) -> Fields:
    by_device = grouped((peak for event in events for peak in event["peaks"]), itemgetter("device"))
    return {
        "duration_s": round(sum(event["duration_s"] for event in events), 6),
        "peaks": [max(own, key=itemgetter("peak_bytes", "exact")) for own in by_device.values()],
        "began_ago_s": None,
        "ended_ago_s": None,
    }


def _add_pools(events: Sequence[Fields]) -> Fields:
    return {"peak_bytes": max(event["peak_bytes"] or 0 for event in events) or None}


def _add_rollups(events: Sequence[Fields]) -> Fields:
    return {
        "events": dict(sum((Counter(event["events"]) for event in events), Counter[str]())),
        **{name: max(event[name] for event in events) for name in ("window_s", "until_s")},
    }


# A kind with a `count`: the field that tells its totals apart, and how its other fields add up.
KINDS: dict[str, tuple[str, Callable[[Sequence[Fields]], Fields]]] = {
    PhaseRuns.kind: ("path", _add_phases),
    Pooled.kind: ("rank", _add_pools),
    RolledUp.kind: ("", _add_rollups),
    Dropped.kind: ("", lambda events: {}),
}


def added_up(source: Iterable[Fields]) -> Iterator[Fields]:
    """Other events as they come, and then the totals."""
    totals: dict[tuple[str, str], Fields] = {}
    for fields in source:
        if fields["kind"] not in KINDS:
            yield fields
            continue
        name, _ = KINDS[fields["kind"]]
        key = fields["kind"], str(fields.get(name))
        if name == "path" and key not in totals and len(totals) >= _MOST_TOTALS:
            fields, key = fields | {name: _OTHER_PHASES}, (key[0], str(_OTHER_PHASES))
        totals[key] = total_of([totals[key], fields]) if key in totals else fields
    yield from totals.values()
