"""What all the analyzer classes do with events, and `stormlog.MemoryAnalyzer`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from stormlog._analysis.report import analyze
from stormlog._model.records import Finding
from stormlog._profilers.analysis.calls import (
    MemoryPattern,
    PerformanceInsight,
    insights_in,
    patterns_in,
)
from stormlog._profilers.analysis.collectives import (
    CollectiveAttributionResult,
    collective_spikes,
    thresholds_of,
)
from stormlog._profilers.analysis.gaps import GapFinding, gap_findings
from stormlog._profilers.analysis.ranks import cross_rank_timeline
from stormlog._profilers.analysis.recordings import recording_of_events
from stormlog._profilers.analysis.report import as_patterns, optimization_report
from stormlog._profilers.formats.events import AnyEvent, TelemetryEventV4
from stormlog._profilers.formats.phases import Phases
from stormlog._profilers.formats.samples import streams_of
from stormlog._profilers.formats.upgrade import as_events


class EventAnalyzer:
    # The plugin whose advice applies.
    _FRAMEWORK: str

    def __init__(self, sensitivity: str, overrides: Mapping[str, Any] | None) -> None:
        self.collective_attribution_config = thresholds_of(sensitivity, overrides)

    def analyze_memory_gaps(
        self, events: Iterable[AnyEvent], *, phase_resolver: Any = None
    ) -> list[GapFinding]:
        """Spikes, drift and fragmentation in what a device uses beyond the allocator's reserve."""
        upgraded = as_events(events)
        return gap_findings(upgraded, Phases(upgraded, phase_resolver), self._FRAMEWORK)

    def analyze_collective_attribution(
        self, events: Iterable[AnyEvent], *, phase_resolver: Any = None
    ) -> list[CollectiveAttributionResult]:
        """The spikes in that gap that coincide across ranks, or with a collective's marker."""
        upgraded, config = as_events(events), self.collective_attribution_config
        return collective_spikes(upgraded, Phases(upgraded, phase_resolver), config)

    def _sections(self, events: Iterable[AnyEvent]) -> dict[str, Any]:
        upgraded = as_events(events)
        spikes = self.analyze_collective_attribution(upgraded)
        return {
            "gap_analysis": [asdict(gap) for gap in self.analyze_memory_gaps(upgraded)],
            "collective_attribution": [asdict(spike) for spike in spikes],
        }


class MemoryAnalyzer(EventAnalyzer):
    """Analyses a `GPUMemoryProfiler`'s results, and telemetry events. It needs no framework."""

    _FRAMEWORK = "torch"

    def __init__(
        self,
        profiler: Any = None,
        collective_sensitivity: str = "medium",
        collective_threshold_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(collective_sensitivity, collective_threshold_overrides)
        self.profiler = profiler

    def _results(self, results: Sequence[Any] | None) -> list[Any]:
        return list(getattr(self.profiler, "results", ()) if results is None else results)

    def analyze_memory_patterns(self, results: Sequence[Any] | None = None) -> list[MemoryPattern]:
        """Functions that keep memory, calls that allocate far more than most, and fragmentation."""
        return list(patterns_in(self._results(results), self._FRAMEWORK))

    def generate_performance_insights(
        self, results: Sequence[Any] | None = None
    ) -> list[PerformanceInsight]:
        """Which function takes most time or memory, and whether memory grows from call to call."""
        return list(insights_in(self._results(results)))

    def analyze_cross_rank_timeline(
        self, events: Iterable[AnyEvent], *, phase_resolver: Any = None
    ) -> dict[str, Any]:
        """Which ranks have samples, and whose memory rose first."""
        upgraded = as_events(events)
        return cross_rank_timeline(upgraded, Phases(upgraded, phase_resolver))

    def generate_optimization_report(
        self, results: Sequence[Any] | None = None, events: Iterable[AnyEvent] | None = None
    ) -> dict[str, Any]:
        """All of the above with a score out of 100, which is None if nothing was measured."""
        upgraded = None if events is None else as_events(events)
        findings = analyze(recording_of_events(upgraded)).findings if upgraded else []
        return self._report(self._results(results), upgraded, findings)

    def _report(
        self, results: list[Any], events: list[TelemetryEventV4] | None, findings: list[Finding]
    ) -> dict[str, Any]:
        sections = {} if events is None else self._sections(events)
        if len({event.rank for event in events or ()}) > 1:
            sections["cross_rank_analysis"] = self.analyze_cross_rank_timeline(events or ())
        patterns = self.analyze_memory_patterns(results)
        patterns += as_patterns(findings, sections.get("gap_analysis", []))
        report = optimization_report(results, patterns, list(insights_in(results)))
        if not (results or findings or streams_of(events or ())):
            report["optimization_score"].update(
                score=None, grade=None, description="Nothing was measured"
            )
        return report | sections
