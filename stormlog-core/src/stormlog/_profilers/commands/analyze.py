"""`analyze`. It imports no framework."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import cattrs

from stormlog._analysis.leak.by_sample import LEAST_LEAK_SAMPLES
from stormlog._analysis.report import Report, analyze
from stormlog._base.lazy import require
from stormlog._base.text import MIB, printable
from stormlog._model.format import RUN_FILE, converter
from stormlog._model.records import HOST, Finding
from stormlog._profilers.analysis.analyzers import MemoryAnalyzer
from stormlog._profilers.analysis.recordings import job_of, recording_of
from stormlog._profilers.analysis.report import described
from stormlog._profilers.analysis.series import SCORE_WITH_LEAK
from stormlog._profilers.commands.arguments import PLOT_NAME
from stormlog._profilers.commands.console import (
    BAD_INPUT,
    ERROR,
    USAGE,
    CommandError,
    check_writable,
    say,
)
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.files import replacing, write_json
from stormlog._profilers.formats.samples import Stream, streams_of
from stormlog._profilers.formats.saved import Saved, open_saved, stated_in
from stormlog._profilers.formats.sessions import SessionSummary
from stormlog._profilers.plots.figures import Lines, draw
from stormlog._profilers.profiling.units import format_bytes
from stormlog._storage.foreign.input import Input
from stormlog._storage.write.user_files import default_name


@dataclass
class _Analysis:
    saved: Saved
    session: SessionSummary | None
    events: list[TelemetryEventV4]
    streams: list[Stream]
    stated: dict[str, Any]
    engine: Report
    findings: list[Finding]
    # The findings were made while the job ran, from far more than this file holds.
    is_judged: bool

    @property
    def series(self) -> tuple[list[float], list[int]]:
        """The times and levels of the fullest accelerator, or else of the host."""
        if not self.streams:
            return [], []
        stream = max(
            self.streams, key=lambda s: (s.device != HOST, max(filter(None, s.levels), default=0))
        )
        known = [(time_s, level) for time_s, level in _points(stream) if level is not None]
        return [time_s for time_s, _ in known], [level for _, level in known]

    @property
    def peak_bytes(self) -> int | None:
        return self.engine.peak_bytes or max(self.series[1], default=None)


def run(options: Namespace) -> int:
    analysis = _open(options.input, options.session_id)
    with ExitStack() as stack:

        def ours(folder: str | None, name: str) -> Path:
            return stack.enter_context(default_name(Path(folder or "", name)))

        plot_path = None
        if not options.tool.saves_series:
            is_text = options.format == "txt"
            text_path, json_path = (options.output, None) if is_text else (None, options.output)
            if options.visualization:
                is_ranked = len({event.rank for event in analysis.events}) > 1
                name = "cross_rank_timeline.png" if is_ranked else PLOT_NAME
                plot_path = ours(options.plot_dir, name)
        else:
            text_path = options.report
            json_path = options.output and ours(options.output, "analysis.json")
            if options.plot:
                plot_path = Path(options.output or "", options.plot)
            elif options.visualize or options.plot == "":
                plot_path = ours(options.output, PLOT_NAME)
        _tell(analysis, options, text_path, json_path, plot_path)
    return 0


def _tell(
    analysis: _Analysis,
    options: Namespace,
    text_path: str | None,
    json_path: str | Path | None,
    plot_path: Path | None,
) -> None:
    for path in filter(None, (text_path, json_path, plot_path)):
        if Path(path).resolve() == Path(options.input).resolve():
            raise CommandError(f"{path} is the input. Write the report to another file.", ERROR)
        check_writable(path)
    if plot_path:
        _check_picture(plot_path)

    report = _report(analysis)
    lines = [*_overview(analysis, options.input), *_findings(analysis, report)]
    lines += (
        _asked_for(analysis, options) if options.tool.saves_series else _grade(analysis, report)
    )
    say(*lines)
    if text_path:
        with replacing(text_path) as file:
            file.writelines(f"{printable(line)}\n" for line in lines)
    if json_path:
        write_json(json_path, report)
    for path in filter(None, (text_path, json_path)):
        say(f"Analysis report saved to {path}")
    if plot_path and analysis.streams:
        ranked = len({stream.samples[0].rank for stream in analysis.streams}) > 1
        labels = [f"rank {s.samples[0].rank}, " * ranked + s.device for s in analysis.streams]
        draw(
            [
                Lines(
                    "Memory over time",
                    dict(zip(labels, map(_points, analysis.streams), strict=True)),
                )
            ],
            plot_path,
        )
        say(f"Visualization saved to {plot_path}")
    elif plot_path:
        say("Visualization skipped: there are no samples to draw.")


def _check_picture(path: Path) -> None:
    kinds = require("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if path.suffix and path.suffix[1:].lower() not in kinds:
        raise CommandError(f"Cannot draw {path}. End it in one of: {', '.join(kinds)}.", USAGE)


def _open(name: str, session_id: str | None) -> _Analysis:
    try:
        if Path(name, RUN_FILE).is_file():
            raise ValueError(f"{name} is a recording. Use: stormlog analyze {name}")
        with ExitStack() as stack:
            saved = open_saved(source := Input(Path(name), stack))
        sessions = job_of(saved, session_id)
    except FileNotFoundError as error:
        raise CommandError(f"Input file {error.filename} not found.", BAD_INPUT) from None
    except OSError as error:
        raise CommandError(f"Cannot read {error.filename}: {error.strerror}.", BAD_INPUT) from None
    except ValueError as error:
        raise CommandError(str(error), BAD_INPUT) from None
    events = [event for session in sessions for event in session.events]
    engine, stated = analyze(recording_of(source, saved, sessions)), stated_in(saved, sessions)
    judged = None
    with suppress(KeyError, TypeError, cattrs.BaseValidationError):
        judged = converter.structure(stated["findings"], list[Finding])
    return _Analysis(
        saved=saved,
        session=sessions[0].summary if sessions else None,
        events=events,
        streams=streams_of(events),
        stated=stated,
        engine=engine,
        findings=engine.findings if judged is None else judged,
        is_judged=judged is not None,
    )


def _points(stream: Stream) -> list[tuple[float, int | None]]:
    pairs = zip(stream.samples, stream.levels, strict=True)
    return [(event.timestamp_ns / 1e9, level) for event, level in pairs]


def _report(analysis: _Analysis) -> dict[str, Any]:
    report = MemoryAnalyzer()._report([], analysis.events, analysis.findings)
    session, stated = analysis.session, analysis.stated
    samples = sum(len(stream.samples) for stream in analysis.streams)
    report["summary"] |= {"peak_memory_bytes": analysis.peak_bytes, "sample_count": samples}
    degraded = sum(event.event_type == "collector_degraded" for event in analysis.events)
    return report | {
        "session": {
            "selected_session_id": session and session.session_id,
            "discovered_session_ids": [one.summary.session_id for one in analysis.saved.sessions],
        },
        "session_status": session and session.status,
        "collector_failure_event_count": stated.get("collector_failure_event_count", degraded),
        "history_retained_events": len(analysis.events),
        "history_dropped_events": None,
        **{name: count for name, count in stated.items() if name.startswith("history_")},
        "findings": converter.unstructure(analysis.findings),
        "notes": analysis.engine.notes,
    }


def _overview(analysis: _Analysis, name: str) -> Iterator[str]:
    times_s, levels = analysis.series
    yield from ("Stormlog Memory Analysis Report", "=" * 40, f"Input file: {name}")
    if session := analysis.session:
        yield f"Telemetry session selected: {session.session_id} ({session.status})"
    yield f"Samples: {len(levels)}"
    for label, level in (
        ("Peak", analysis.peak_bytes),
        ("Average", fmean(levels) if levels else None),
        ("Minimum", min(levels, default=None)),
    ):
        words = "not measured" if level is None else format_bytes(level)
        in_mb = f" ({level / MIB:.2f} MB)" if level and level >= 1024 * MIB else ""
        yield f"{label} Memory: {words}{in_mb}"
    if times_s:
        yield f"Duration: {times_s[-1] - times_s[0]:.2f} seconds"
    yield from (f"Note: {note}" for note in analysis.engine.notes)


def _findings(analysis: _Analysis, report: dict[str, Any]) -> Iterator[str]:
    for finding in analysis.findings:
        yield from ("", f"{finding.severity.upper()}: {described(finding)}")
        yield from (f"  {words}" for words in (finding.why, finding.advice) if words)
    yield from ("", f"Gap findings: {len(report['gap_analysis'])}")
    for gap in report["gap_analysis"]:
        yield f"  - {gap['classification']}: {gap['description']} (Severity: {gap['severity']})"
        if phase := gap["phase_attribution"]:
            yield f"    in phase {' or '.join(phase['phase_paths'])}"
    for spike in report["collective_attribution"]:
        gap_size = format_bytes(spike["evidence"]["peak_gap_bytes"])
        yield f"  - {spike['classification']}: {gap_size} on rank {spike['rank']}"
    if ranks := report.get("cross_rank_analysis"):
        yield from ("", f"Participating ranks: {', '.join(map(str, ranks['participating_ranks']))}")
        yield from ranks["notes"]
        for first in ranks["first_cause_suspects"][:1]:
            yield f"Top first-cause suspect: rank {first['rank']} ({first['confidence']})"


def _grade(analysis: _Analysis, report: dict[str, Any]) -> Iterator[str]:
    score = report["optimization_score"]
    graded = f"{score['score']}/100, grade {score['grade']}. " if score["grade"] else ""
    yield from ("", f"Optimization score: {graded}{score['description']}.")
    if 0 < len(analysis.series[1]) < LEAST_LEAK_SAMPLES and not analysis.is_judged:
        yield f"There are too few samples to show a leak: it takes {LEAST_LEAK_SAMPLES}."


def _asked_for(analysis: _Analysis, options: Namespace) -> Iterator[str]:
    analyzer = options.tool.analyzer()
    times_s, levels = analysis.series
    result = SimpleNamespace(
        timestamps=times_s,
        memory_usage=[] if analysis.is_judged else [level / analyzer._UNIT for level in levels],
        peak_memory=analysis.peak_bytes,
        average_memory=fmean(levels or [0]),
    )
    serious = [f for f in analysis.findings if f.severity not in ("info", "low")]
    if options.detect_leaks:
        leaks = [
            (f"{one['type']}: {one['description']}", one["severity"])
            for one in analyzer.detect_memory_leaks(result)
        ]
        leaks = leaks or [
            (f"leak: {described(f)}", f.severity) for f in serious if f.kind == "leak"
        ]
        yield from ("", "Memory Leak Analysis:")
        if leaks:
            yield "Potential memory leaks detected:"
            yield from (f"  - {words} (Severity: {severity})" for words, severity in leaks)
        elif len(levels) >= LEAST_LEAK_SAMPLES:
            yield "No memory leaks detected"
        else:
            yield f"There are too few samples to tell: it takes {LEAST_LEAK_SAMPLES}."
    if options.optimize:
        score = analyzer.score_optimization(result, analysis.events)
        overall = min(score["overall_score"], SCORE_WITH_LEAK if serious else 10)
        yield from ("", "Optimization Analysis:")
        yield (
            f"Overall Score: {overall:.1f}/10"
            if score["categories"]
            else "Overall Score: not measured"
        )
        yield from (f"  {name}: {value:.1f}/10" for name, value in score["categories"].items())
        advice = [f.advice for f in serious if f.advice] or score["top_recommendations"]
        yield from ["Top Recommendations:"] if advice else ()
        yield from (f"  {number}. {words}" for number, words in enumerate(advice, 1))
