"""Give a recording's peak its remedies, and the findings of a full device the best of them."""

from collections.abc import Sequence

import attrs

from stormlog._analysis.oom_advice import with_remedy
from stormlog._analysis.remedies.data import joining
from stormlog._analysis.remedies.recorded import situation_of
from stormlog._model.peak import Peak, Remedy
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._plugins.discovery import Plugin
from stormlog._plugins.remedies import with_remedies


def advised(
    recording: Recording,
    peak: Peak,
    findings: Sequence[Finding],
    plugins: Sequence[Plugin],
    *,
    has_died: bool,
    is_full: bool,
    steps: int,
    ranks: int,
) -> Peak:
    """Where a leak's holder has most of the peak, any other remedy would only put off the end."""
    situation = situation_of(
        recording, peak, has_died=has_died, is_full=is_full, steps=steps, ranks=ranks
    )
    own = sum(part.bytes for part in peak.parts if part.role != "baseline")
    leaks = (f for f in findings if f.kind == "leak" and f.severity != "info" and f.holder)
    leak = next((f for f in leaks if f.device == peak.device and (f.bytes or 0) > own / 2), None)
    # A list that is joined in the end was gathered on purpose.
    if leak is None or joining(situation):
        return with_remedies(peak, situation, plugins)
    remedy = Remedy(
        name=Remedy.OF_A_LEAK,
        advice=leak.advice or "",
        location=leak.location,
        saves_bytes=min(leak.bytes or 0, own),
        basis="measured",
    )
    return attrs.evolve(peak, remedies=(remedy,))


def with_the_best(finding: Finding, peak: Peak) -> Finding:
    best = next((each for each in peak.remedies if each.name != Remedy.OF_A_LEAK), None)
    # The failure that a job has caught may have been at another moment.
    if not (best and finding.advice) or finding.evidence.get("caught"):
        return finding
    return attrs.evolve(finding, advice=with_remedy(finding.advice, best.advice))
