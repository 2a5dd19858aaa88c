"""`analyze`. It imports no framework."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import cattrs

from stormlog._analysis.leak.by_sample import LEAST_LEAK_SAMPLES
from stormlog._analysis.report import analyze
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
from stormlog._profilers.formats.files import replacing, write_json
from stormlog._profilers.formats.samples import Stream, streams_of
from stormlog._profilers.formats.saved import open_saved, stated_in
from stormlog._profilers.plots.figures import Lines, draw
from stormlog._profilers.profiling.units import format_bytes
from stormlog._storage.foreign.input import Input
from stormlog._storage.write.user_files import default_name

_TOO_FEW = f"There are too few samples to look for a leak. That needs {LEAST_LEAK_SAMPLES}."


class _Analysis:
    def __init__(self, name: str, session_id: str | None) -> None:
        # Unlike Path.is_file, this never raises. Opening the path will say what is wrong with it.
        if os.path.isfile(Path(name, RUN_FILE)):
            raise CommandError(f"{name} is a recording. Use: stormlog analyze {name}", BAD_INPUT)
        try:
            with ExitStack() as stack:
                self.saved = open_saved(source := Input(Path(name), stack))
            sessions = job_of(self.saved, session_id)
        except FileNotFoundError as error:
            raise CommandError(f"Input file {error.filename} not found.", BAD_INPUT) from None
        except OSError as error:
            raise CommandError(
                f"Cannot read {error.filename}: {error.strerror}.", BAD_INPUT
            ) from None
        except ValueError as error:
            raise CommandError(str(error), BAD_INPUT) from None
        self.session = sessions[0].summary if sessions else None
        self.events = [event for session in sessions for event in session.events]
        self.streams, self.stated = streams_of(self.events), stated_in(self.saved, sessions)
        engine = analyze(recording_of(source, self.saved, sessions))
        self.notes, self.findings, self.is_judged = engine.notes, engine.findings, False
        # Findings that were made while the job ran come from far more than this file holds.
        with suppress(KeyError, TypeError, cattrs.BaseValidationError):
            self.findings = converter.structure(self.stated["findings"], list[Finding])
            self.is_judged = True
        # The fullest accelerator, or else the host.
        main = max(self.streams, key=lambda s: (s.device != HOST, _highest(s)), default=None)
        known = [(t, level) for t, level in (main.points if main else ()) if level is not None]
        self.times_s, self.levels = [t for t, _ in known], [level for _, level in known]
        self.peak_bytes = engine.peak_bytes or max(self.levels, default=None)


def _highest(stream: Stream) -> int:
    return max(filter(None, stream.levels), default=0)


def run(options: Namespace) -> int:
    analysis = _Analysis(options.input, options.session_id)
    with ExitStack() as stack:
        text_path, json_path, plot_path = paths = _outputs(analysis, options, stack)
        for path in filter(None, paths):
            if Path(path).resolve() == Path(options.input).resolve():
                raise CommandError(f"{path} is the input. Write the report to another file.", ERROR)
            check_writable(path)
        if plot_path:
            _check_picture(plot_path)

        report, takes_flags = _report(analysis), options.tool.saves_series
        lines = [*_overview(analysis, options.input), *_findings(analysis, report)]
        lines += _asked_for(analysis, options) if takes_flags else _grade(analysis, report)
        say(*lines)
        if text_path:
            with replacing(text_path) as file:
                file.writelines(f"{printable(line)}\n" for line in lines)
        if json_path:
            write_json(json_path, report)
        say(*(f"Analysis report saved to {path}" for path in (text_path, json_path) if path))
        if plot_path:
            say(_plot(analysis.streams, plot_path))
    return 0


def _outputs(
    analysis: _Analysis, options: Namespace, stack: ExitStack
) -> tuple[str | None, str | Path | None, Path | None]:
    """Where the text, the JSON and the plot go."""

    def ours(folder: str | None, name: str) -> Path:
        return stack.enter_context(default_name(Path(folder or "", name)))

    if not options.tool.saves_series:
        is_ranked = len({event.rank for event in analysis.events}) > 1
        name = "cross_rank_timeline.png" if is_ranked else PLOT_NAME
        plot = ours(options.plot_dir, name) if options.visualization else None
        return (
            (options.output, None, plot)
            if options.format == "txt"
            else (None, options.output, plot)
        )
    plot = Path(options.output or "", options.plot) if options.plot else None
    if not plot and (options.visualize or options.plot == ""):
        plot = ours(options.output, PLOT_NAME)
    return options.report, options.output and ours(options.output, "analysis.json"), plot


def _check_picture(path: Path) -> None:
    kinds = require("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if path.suffix and path.suffix[1:].lower() not in kinds:
        raise CommandError(f"Cannot draw {path}. End it in one of: {', '.join(kinds)}.", USAGE)


def _plot(streams: list[Stream], path: Path) -> str:
    if not streams:
        return "Visualization skipped: there are no samples to draw."
    is_ranked = len({stream.samples[0].rank for stream in streams}) > 1
    series = {f"rank {s.samples[0].rank}, " * is_ranked + s.device: s.points for s in streams}
    draw([Lines("Memory over time", series)], path)
    return f"Visualization saved to {path}"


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
        "notes": analysis.notes,
    }


def _overview(analysis: _Analysis, name: str) -> Iterator[str]:
    times_s, levels = analysis.times_s, analysis.levels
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
    yield from (f"Note: {note}" for note in analysis.notes)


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
    if 0 < len(analysis.levels) < LEAST_LEAK_SAMPLES and not analysis.is_judged:
        yield _TOO_FEW


def _asked_for(analysis: _Analysis, options: Namespace) -> Iterator[str]:
    analyzer, levels = options.tool.analyzer(), analysis.levels
    result = SimpleNamespace(
        timestamps=analysis.times_s,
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
            yield _TOO_FEW
    if options.optimize:
        score = analyzer.score_optimization(result, analysis.events)
        overall = min(score["overall_score"], SCORE_WITH_LEAK if serious else 10)
        yield from ("", "Optimization Analysis:")
        yield "Overall Score: " + (f"{overall:.1f}/10" if score["categories"] else "not measured")
        yield from (f"  {name}: {value:.1f}/10" for name, value in score["categories"].items())
        advice = [f.advice for f in serious if f.advice] or score["top_recommendations"]
        yield from ["Top Recommendations:"] if advice else ()
        yield from (f"  {number}. {words}" for number, words in enumerate(advice, 1))
