"""Where growth led to an out-of-memory failure, tell the two as one."""

import attrs

from stormlog._model.records import HOST, Finding

# Of what was allocated at the failure.
_ENOUGH_TO_BLAME = 0.1
# The causes that each kind of growth can lead to.
_LEADS_TO = {
    "leak": (
        *("live_tensors", "host_memory", "pinned_memory"),
        *("process_cap", "fragmentation", "unknown"),
    ),
    "loading": ("live_tensors", "host_memory", "process_cap", "unknown"),
    "hidden_memory": ("outside_allocator", "unknown"),
}


def told_as_one(findings: list[Finding]) -> list[Finding]:
    """The `oom` finding takes over the growth's holder and fix. The growth's own is kept."""
    oom = next((f for f in findings if f.kind == "oom" and f.severity == "critical"), None)
    suspects = [finding for finding in findings if oom and _led_to(finding, oom)]
    if not (oom and suspects):
        return findings
    growth = max(suspects, key=_bytes)
    what = growth.title[0].lower() + growth.title[1:]
    location, why, advice = growth.location, growth.why, growth.advice
    if growth.cause == "unknown" and not growth.holder and oom.holder:
        # The search ran out of time, but the census at the failure did not.
        why, advice = None, f"See whether {oom.holder} needs to keep all that it gains."
    story = attrs.evolve(
        oom,
        title=f"{oom.title}, after {'a leak' if growth.kind == 'leak' else 'steady growth'}",
        holder=growth.holder or oom.holder,
        location=oom.location or location,
        library=growth.library,
        why=f"{what}{f': {why}' if why else ''}. In the end {oom.why}",
        advice=" ".join(filter(None, (advice, "A smaller batch would only put this off."))),
        evidence={
            **oom.evidence,
            "growth": {
                "kind": growth.kind,
                "cause": growth.cause,
                "bytes": _bytes(growth),
                "keeper": growth.evidence.get("keeper"),
                "location": attrs.asdict(location) if location else None,
            },
        },
    )
    marked = attrs.evolve(growth, evidence={**growth.evidence, "led_to_oom": True})
    return [story if f is oom else marked if f is growth else f for f in findings]


def _bytes(growth: Finding) -> int:
    return int(growth.evidence.get("workers_bytes") or growth.bytes or 0)


def _led_to(growth: Finding, oom: Finding) -> bool:
    if oom.cause not in _LEADS_TO.get(growth.kind, ()) or growth.device != oom.device:
        return False
    if growth.severity in ("info", "low") or growth.cause in ("step", "spike"):
        return False
    # A host is shared by its processes, but each rank's "cuda:0" may be another GPU.
    one, other = growth.process, oom.process
    if one and other and one != other and (oom.device != HOST or one.host != other.host):
        return False
    return _bytes(growth) >= _ENOUGH_TO_BLAME * (oom.evidence.get("allocated_bytes") or 0)
