"""Run the analyzers over a recording, and gather what they say."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs

from stormlog._analysis.accept import Rule, applied, rules
from stormlog._analysis.compilation.programs import ProgramUse, program_uses
from stormlog._analysis.imported import FileRead, devices_in_file, file_read, status_in_file
from stormlog._analysis.ledger.accounts import Account, accounts_of, knows_the_jobs_share
from stormlog._analysis.oom.after_growth import told_as_one
from stormlog._analysis.peak.contents import PeakContents, peak_contents
from stormlog._analysis.peak.devices import DeviceUse, device_uses
from stormlog._analysis.peak.explanation import peaks_of
from stormlog._analysis.peak.phases import PhaseUse, phase_uses
from stormlog._analysis.ranks.presence import RankList, rank_list, rank_notes
from stormlog._analysis.ranks.shared import once_for_all_ranks
from stormlog._analysis.retention import (
    HealthChange,
    Retention,
    WorkerPool,
    health_changes,
    health_notes,
    retention_notes,
    retention_of,
    worker_pools,
)
from stormlog._analysis.status import Status, ending_of
from stormlog._base.display import Displayed
from stormlog._base.text import counted
from stormlog._model import series_names
from stormlog._model.events import Ended, Imported, Unmeasured
from stormlog._model.format import Dropped, converter
from stormlog._model.peak import Peak
from stormlog._model.peak_blocks import is_notable
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, SEVERITIES, Finding
from stormlog._plugins.discovery import Plugin, discover
from stormlog._plugins.load import load

# A peak this near to the job's failure is the moment of the failure.
_AT_THE_END_S = 2.0
_ANALYZER_TIMEOUT_S = 10.0
_ANALYZER_TIMEOUT_PER_READING_S = 1e-5


@attrs.frozen(kw_only=True)
class Report(Displayed):
    """What a recording shows. None stands for what is unknown."""

    # None for a whole file of another tool that does not show how the job ended.
    status: Status | None
    exit_code: int | None
    # The job's peak on its fullest accelerator, or on the host if it used none.
    peak_bytes: int | None
    # What that peak was made of.
    peak: Peak | None
    # The same for the first few accelerators and the host, as far as it is known.
    peaks: list[Peak]
    devices: list[DeviceUse]
    # For each device, the parts that sum to its total.
    ledger: list[Account]
    # Most important first.
    findings: list[Finding]
    phases: list[PhaseUse]
    programs: list[ProgramUse]
    # For each device, the fullest census that was taken.
    at_peak: list[PeakContents]
    pools: list[WorkerPool]
    retention: Retention
    health: list[HealthChange]
    # What could not be measured or analysed, and why.
    notes: list[str]
    command: str
    duration_s: float
    steps: int | None
    file: FileRead | None = None
    # None unless the job has several ranks.
    ranks: RankList | None = None

    # IPython prefers a class's own `__repr__` to what it inherits.
    _repr_pretty_ = Displayed._repr_pretty_

    def to_dict(self) -> dict[str, Any]:
        """The object that `stormlog analyze --format json` prints."""
        data: dict[str, Any] = converter.unstructure(attrs.evolve(self, peak=None, peaks=[]))
        data["peak"] = self.peak and self.peak.to_dict()
        data["peaks"] = [peak.to_dict() for peak in self.peaks]
        for finding in data["findings"]:
            # A file may name a rank and no process.
            if finding["process"] and not finding["process"]["pid"]:
                finding["process"]["pid"] = None
        return data


def analyze(recording: Recording | str | os.PathLike[str], *, accept: Iterable[str] = ()) -> Report:
    """Analyse a recording, or the one at a path, with every installed analyzer.

    Findings whose holder, kind, cause or subject is in `accept` become `info`.
    """
    accepted = rules(accept)
    recording = recording if isinstance(recording, Recording) else load(recording)
    return build_report(recording, discover(), accepted=accepted)


def build_report(
    recording: Recording,
    plugins: list[Plugin],
    timeout_s: float | None = None,
    *,
    accepted: Sequence[Rule] = (),
) -> Report:
    if timeout_s is None:
        readings = sum(len(timeline.values) for timeline in recording.timelines())
        timeout_s = _ANALYZER_TIMEOUT_S + readings * _ANALYZER_TIMEOUT_PER_READING_S
    findings = []
    for plugin in plugins:
        found = plugin.gather("stormlog_analyze", Finding, timeout_s, recording=recording)
        if found:
            findings += plugin.attempt(lambda found=found: _storable(found)) or []  # type: ignore[misc]
    findings = [applied(f, accepted) for f in once_for_all_ranks(told_as_one(findings))]
    findings.sort(key=lambda finding: (-SEVERITIES.index(finding.severity), -(finding.bytes or 0)))

    ending, file = ending_of(recording), file_read(recording)
    devices = devices_in_file(file, recording) if file else device_uses(recording)
    steps = max(
        (int(timeline.last) for timeline in recording.timelines(series_names.STEPS)), default=None
    )
    peaks = peaks_of(recording, devices, findings)
    report = Report(
        status=status_in_file(recording, ending.status, findings),
        exit_code=ending.ended.exit_code if ending.ended else None,
        peak_bytes=devices[0].peak_bytes if devices else None,
        peak=peaks[0] if peaks else None,
        peaks=list(filter(None, peaks)),
        devices=devices,
        ledger=accounts_of(recording),
        findings=findings,
        phases=phase_uses(recording),
        programs=program_uses(recording),
        at_peak=peak_contents(recording),
        pools=worker_pools(recording),
        retention=retention_of(recording),
        health=health_changes(recording),
        notes=[],
        command=recording.command,
        duration_s=round(recording.duration_s, 3),
        steps=steps,
        file=file,
        ranks=rank_list(recording),
    )
    # A fault in working out the remedies must not cost the verdict.
    pricing = Plugin(name="the pricing of remedies")
    report = (
        pricing.attempt(partial(_with_remedies, report, recording, plugins), timeout_s) or report
    )
    notes = _notes(recording, [*plugins, pricing], ending.status)
    return attrs.evolve(report, notes=list(dict.fromkeys(notes)))


def fatal_oom(report: Report) -> Finding | None:
    found = (f for f in report.findings if f.kind == "oom" and not f.evidence.get("caught"))
    return next(found, None) if report.status == "oom" else None


def leading_peak(report: Report) -> Peak | None:
    """That of the device that ran out, or else the job's."""
    oom = fatal_oom(report)
    device = oom.device if oom else HOST if report.status == "killed" else None
    if device is None:
        return report.peak
    # An error and an allocator may name one accelerator differently.
    alike = [peak for peak in report.peaks if (peak.device == HOST) == (device == HOST)]
    return min(alike, key=lambda peak: peak.device != device, default=None)


def fatal_peak(report: Report) -> Peak | None:
    """The peak at which the job died, if it did not come down from it first."""
    peak, oom = leading_peak(report), fatal_oom(report)
    if report.status not in ("oom", "killed") or peak is None:
        return None
    if report.file:
        return peak if peak.request else None
    end_s = (oom and oom.evidence.get("time_s")) or report.duration_s
    is_last_step = not (peak.step and report.steps) or peak.step >= report.steps
    is_recent = peak.time_s is not None and abs(end_s - peak.time_s) < _AT_THE_END_S
    return peak if is_last_step and is_recent else None


def _with_remedies(report: Report, recording: Recording, plugins: list[Plugin]) -> Report:
    oom, fatal, leading = fatal_oom(report), fatal_peak(report), leading_peak(report)
    wanted = [peak for peak in report.peaks if peak is report.peak or peak is leading]
    for old in (peak for peak in wanted if is_notable(peak) or peak.request):
        # Not at the top: most jobs' summaries are spared these imports.
        from stormlog._analysis.remedies.advising import advised, with_the_best

        is_full = bool(oom and old is leading and (old is fatal or old.request))
        new = advised(
            recording,
            old,
            report.findings,
            plugins,
            has_died=is_full or old is fatal,
            is_full=is_full,
            steps=report.steps or 0,
            ranks=(report.ranks and report.ranks.world_size) or 1,
        )
        report = attrs.evolve(
            report,
            peak=new if report.peak is old else report.peak,
            peaks=[new if each is old else each for each in report.peaks],
            findings=[
                with_the_best(each, new) if each.device == new.device or each is oom else each
                for each in report.findings
            ],
        )
    return report


def _storable(findings: list[Finding]) -> list[Finding]:
    """Analyzers compute with numpy, whose numbers JSON does not take."""
    text = json.dumps(converter.unstructure(findings), default=lambda value: value.tolist())
    return converter.structure(json.loads(text, parse_constant=lambda name: None), list[Finding])


def _notes(recording: Recording, plugins: list[Plugin], status: Status) -> Iterator[str]:
    if recording._sources and not any(source.process for source in recording._sources):
        yield (
            "Watched from outside only, so there are no framework figures, steps or source lines."
            " They take `stormlog run` from the job's own Python environment, or `stormlog attach`."
        )
    yield from rank_notes(recording)
    for read in recording.events(Imported):
        yield from (f"This result is partial: {reason}." for reason in read.partial)
        yield from read.notes
    if status == "incomplete" and not recording.events(Imported):
        if recording.events(Ended):
            yield "The process ended. Its exit code is unknown, since Stormlog did not start it."
        else:
            yield "The recording stops before the job's end, so how it ended is unknown."
    for unmeasured in recording.events(Unmeasured):
        if not (unmeasured.what == series_names.JOBS_SHARE and knows_the_jobs_share(recording)):
            yield f"Not measured: {unmeasured.what} ({unmeasured.reason})."

    yield from health_notes(recording, {p.name: p.failure for p in plugins if p.failure})
    yield from retention_notes(recording)
    if dropped := sum(event.count for event in recording.events(Dropped)):
        yield f"{counted(dropped, 'record')} could not be written to the recording."
    yield from (f"This result is partial: it leaves out {name}." for name in recording._unread)
    if recording.skipped_records:
        yield f"Skipped {counted(recording.skipped_records, 'incomplete or damaged record')}."
