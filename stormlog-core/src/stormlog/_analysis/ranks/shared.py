"""Report a fault that several ranks share once."""

import re

import attrs

from stormlog._model.recording import grouped
from stormlog._model.records import SEVERITIES, Finding

_FIGURE = re.compile(r"\d[\d.,]*(?: (?:[KMGTP]i)?B| s| min| h)?")
_SAME_MOMENT_S = 3.0
# Of two leaks' rates.
_ALIKE = 1.25


def once_for_all_ranks(findings: list[Finding]) -> list[Finding]:
    """The worst of each fault stands for the rest, and lists them in `evidence["ranks"]`."""
    findings = _without_attributed(findings)
    faults = grouped(findings, _fault)
    _adopt_unexplained(faults)
    return [one for same in faults.values() for part in _by_line(same) for one in _merged(part)]


def _rank(finding: Finding) -> int | None:
    return finding.process.rank if finding.process else None


def _fault(finding: Finding) -> object:
    process = finding.process
    if not process or process.rank is None or "ranks" in finding.evidence:
        return id(finding)
    if finding.kind in ("imbalance", "rank_failure") or finding.severity == "critical":
        return id(finding)
    # Each rank has a device of its own, and figures of its own.
    device = _FIGURE.sub("", finding.device or "")
    is_named = finding.holder or finding.subject or finding.kind == "leak"
    words = None if is_named else _FIGURE.sub("", finding.title)
    return finding.kind, process.role, device, finding.cause, finding.holder, finding.subject, words


def _adopt_unexplained(faults: dict[object, list[Finding]]) -> None:
    """A rank whose search ran out of time joins those that leak as fast and did find out why."""
    leaks = {key: same for key, same in faults.items() if same[0].kind == "leak"}
    explained = [same for same in leaks.values() if same[0].cause != "unknown"]
    for key, unknown in leaks.items():
        for finding in (
            list(unknown) if unknown[0].cause == "unknown" and isinstance(key, tuple) else ()
        ):
            if same := next((s for s in explained if _is_as_fast(finding, s[0])), None):
                same.append(finding)
                unknown[:] = [other for other in unknown if other is not finding]


def _is_as_fast(one: Finding, other: Finding) -> bool:
    low, high = sorted(finding.evidence.get("bytes_per_s") or 0 for finding in (one, other))
    is_peer = _rank(other) not in (None, _rank(one)) and _fault(one)[:3] == _fault(other)[:3]  # type: ignore[index]
    return bool(is_peer and low and high <= _ALIKE * low)


def _by_line(same: list[Finding]) -> list[list[Finding]]:
    """Two lines are two faults. A rank that found no line goes with the commonest."""
    lines = grouped(same, lambda f: f.location and (f.location.file, f.location.line))
    if len(lines) > 1 and None in lines:
        unplaced = lines.pop(None)
        max(lines.values(), key=len).extend(unplaced)
    return list(lines.values())


def _merged(same: list[Finding]) -> list[Finding]:
    if len({finding.process for finding in same}) < 2:
        return same

    def weight(finding: Finding) -> tuple[object, ...]:
        known = (finding.evidence.get("led_to_oom"), finding.cause != "unknown", finding.location)
        return *map(bool, known), SEVERITIES.index(finding.severity), finding.bytes or 0

    worst = max(same, key=weight)
    evidence = {
        **worst.evidence,
        "ranks": sorted({rank for finding in same if (rank := _rank(finding)) is not None}),
        "ranks_bytes": sum(finding.bytes or 0 for finding in same) or None,
    }
    if unexplained := [_rank(finding) for finding in same if finding.cause != worst.cause]:
        evidence["unexplained_ranks"] = unexplained
    severity = max((finding.severity for finding in same), key=SEVERITIES.index)
    return [attrs.evolve(worst, severity=severity, evidence=evidence)]


def _without_attributed(findings: list[Finding]) -> list[Finding]:
    """A step or a spike that was put down to communication is not also reported as unexplained."""
    buffers = [f for f in findings if (f.kind, f.cause) == ("hidden_memory", "communication")]

    def is_covered(finding: Finding) -> bool:
        time_s = finding.evidence.get("time_s", 0)
        return any(
            _rank(finding) in covering.evidence.get("ranks", ())
            and any(abs(time_s - t) < _SAME_MOMENT_S for t in covering.evidence.get("times_s", ()))
            and SEVERITIES.index(finding.severity) <= SEVERITIES.index(covering.severity)
            for covering in buffers
        )

    jumps = [("hidden_memory", "step"), ("hidden_memory", "spike")]
    return [f for f in findings if not ((f.kind, f.cause) in jumps and is_covered(f))]
