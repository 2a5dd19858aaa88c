"""Tell which findings are new, although lines, pids, devices' numbers and sizes all move."""

import ntpath
from collections.abc import Callable

import attrs

from stormlog._model.records import HOST, Finding

# These restate figures, which are compared as figures.
_FIGURES = ("phase_peak", "holder")


@attrs.frozen(kw_only=True)
class Findings:
    new: list[Finding]
    resolved: list[Finding]
    # As AFTER has them.
    remaining: list[Finding]


def matched(before: list[Finding], after: list[Finding]) -> Findings:
    resolved = [finding for finding in before if finding.kind not in _FIGURES]
    found = [finding for finding in after if finding.kind not in _FIGURES]
    remaining: set[int] = set()
    for is_same in _SIGNS:
        for index, now in enumerate(found):
            earlier = (was for was in resolved if _are_alike(was, now) and is_same(was, now))
            if index not in remaining and (match := next(earlier, None)):
                resolved.remove(match)
                remaining.add(index)
    return Findings(
        new=[finding for index, finding in enumerate(found) if index not in remaining],
        resolved=resolved,
        remaining=[found[index] for index in sorted(remaining)],
    )


def _are_alike(was: Finding, now: Finding) -> bool:
    if was.kind != now.kind or (was.device == HOST) != (now.device == HOST):
        return False
    # A failure has no cause, and its title starts with the error's class.
    return was.kind != "failure" or was.title.partition(":")[0] == now.title.partition(":")[0]


def _name(finding: Finding) -> str | None:
    return finding.holder or finding.subject


def _statement(finding: Finding) -> tuple[str, str] | None:
    place = finding.location
    return (ntpath.basename(place.file), place.source) if place and place.source else None


def _is_untraced(finding: Finding) -> bool:
    """The search for its holder did not finish, so it may be any."""
    return finding.cause == "unknown" and not _name(finding)


# Surest first, so that a vague match does not take the partner of an exact one.
_SIGNS: tuple[Callable[[Finding, Finding], bool], ...] = (
    lambda a, b: (_name(a), _statement(a), a.cause) == (_name(b), _statement(b), b.cause),
    lambda a, b: _name(a) is not None and _name(a) == _name(b),
    lambda a, b: _statement(a) is not None and _statement(a) == _statement(b),
    lambda a, b: not (_name(a) or _name(b)) and a.cause == b.cause,
    lambda a, b: _is_untraced(a) or _is_untraced(b),
)
