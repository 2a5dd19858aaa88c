"""Which of a report's peaks to tell of, and in what words."""

import attrs

from stormlog._analysis.oom.analyzer import HOLDERS_ARE, NOT_THE_HOLDERS
from stormlog._analysis.report import Report, fatal_oom, fatal_peak, leading_peak
from stormlog._base.text import size
from stormlog._model.origins.activities import BACKWARD, FORWARD, OPTIMIZER
from stormlog._model.peak import Peak
from stormlog._model.peak_blocks import described, is_notable
from stormlog._model.records import HOST, Finding


def ordered_peaks(report: Report) -> list[Peak]:
    leading = leading_peak(report)
    return sorted(report.peaks, key=lambda peak: peak is not leading)


def at_the_failure(peak: Peak) -> Peak:
    """The request that failed may have come a line after the last that succeeded."""
    is_later = peak.request and peak.request.location != peak.location
    return attrs.evolve(peak, activity=peak.request.activity) if peak.request and is_later else peak


def explains_the_end(report: Report) -> bool:
    """Whether the peak is the news, and not a leak or something beside the job's own memory."""
    oom, peak = fatal_oom(report), leading_peak(report)
    if report.status not in ("oom", "killed") or not (peak and is_notable(peak)):
        return False
    has_leak = any(f.kind == "leak" and f.severity != "info" for f in report.findings)
    is_beside = oom is not None and oom.cause in NOT_THE_HOLDERS
    return not (has_leak or is_beside)


def moment(peak: Peak, report: Report) -> list[str]:
    """A job that takes no steps is in its first throughout, which is not worth saying."""
    has_steps = report.steps or peak.activity in (FORWARD, BACKWARD, OPTIMIZER)
    # Past the last step of a job that ran to its end, no other was under way.
    is_after = report.status == "completed" and (peak.step or 0) > (report.steps or 0)
    step = f"in step {peak.step:,}" if peak.step and has_steps and not is_after else None
    return [words for words in (step, peak.activity and f"in {peak.activity}") if words]


def title(peak: Peak, report: Report, *, is_brief: bool = False) -> str:
    words = f"What filled {'the host' if peak.device == HOST else peak.device}"
    if peak.process and peak.process.rank is not None and peak.device != HOST:
        words += f" (rank {peak.process.rank})"
    if not is_brief:
        uses = [use for use in report.devices if use.name == peak.device]
        use = min(uses, key=lambda use: abs((use.peak_bytes or 0) - peak.bytes), default=None)
        words += f": {size(peak.bytes)}"
        oom, capacity = fatal_oom(report), use and use.capacity_bytes
        # The host's may have been a limit on address space, which counts more than this.
        limit = oom and oom.device == peak.device == HOST and oom.evidence.get("capacity_bytes")
        words += f" of {size(capacity)}" if capacity and (limit or capacity) == capacity else ""
    # The headline has the moment of a failure.
    fatal = fatal_peak(report)
    is_told = fatal is not None and fatal.parts is peak.parts
    return ", ".join([words, *(() if is_told else moment(peak, report))])


def without_repeats(report: Report) -> tuple[Report, list[Peak]]:
    """For showing findings and peaks together, below the headline. The leading peak is first."""
    oom, leading, peaks = fatal_oom(report), leading_peak(report), ordered_peaks(report)
    findings = [each for each in report.findings if not (peaks and each.kind == "holder")]
    if oom and leading:
        told = _without_holders(oom, leading) if is_notable(leading) else oom
        if leading is fatal_peak(report):
            request = leading.request
            told = attrs.evolve(
                told,
                location=oom.location or (request and request.location) or leading.location,
                evidence={**oom.evidence, "requested_for": request and described(request)},
            )
            peaks[0] = attrs.evolve(leading, location=None, request=None, short_by_bytes=None)
        findings = [told if each is oom else each for each in findings]
    return attrs.evolve(report, findings=findings), peaks


def _without_holders(oom: Finding, peak: Peak) -> Finding:
    """They stay if the peak does not name the largest, or if a leak is theirs."""
    largest = next(iter(oom.evidence.get("holders") or ()), None)
    if not largest or all(part.holder != largest["name"] for part in peak.parts):
        return oom
    clauses = [each for each in (oom.why or "").split("; ") if not each.startswith(HOLDERS_ARE)]
    holder = oom.holder if oom.evidence.get("growth") else None
    return attrs.evolve(oom, why="; ".join(clauses), holder=holder)
