"""0.4's optimization report, from the engine's findings and the patterns in profiled calls."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from stormlog._model.records import Finding
from stormlog._profilers.analysis.calls import MemoryPattern, PerformanceInsight

_PENALTIES = {"critical": 35, "warning": 15, "info": 0}
_GRADES = {
    90: ("A", "No memory problem found"),
    80: ("B", "Worth a look"),
    70: ("C", "There is memory to win back"),
    60: ("D", "A serious memory problem"),
    0: ("F", "Several serious memory problems"),
}
_SEVERITIES = {"critical": "critical", "high": "critical", "medium": "warning"}
_PRIORITIES = {"critical": "high", "warning": "medium", "info": "low"}
_TYPES = {"leak": "memory_leak", "oom": "out_of_memory"}


def as_patterns(findings: list[Finding], gaps: list[dict[str, Any]]) -> Iterator[MemoryPattern]:
    for gap in gaps:
        kind, words, severity = gap["classification"], gap["description"], gap["severity"]
        yield MemoryPattern(kind, words, severity, [], gap["evidence"], gap["remediation"])
    for finding in findings:
        is_a_gap = gaps and finding.kind in ("hidden_memory", "fragmentation")
        if finding.severity != "info" and not is_a_gap:
            yield MemoryPattern(
                _TYPES.get(finding.kind, finding.kind),
                described(finding),
                _severity(finding),
                [],
                {"bytes": finding.bytes, **finding.evidence},
                [finding.advice] if finding.advice else [],
            )


def _severity(finding: Finding) -> str:
    # A leak has no bound, so in the end it is critical however slow it is.
    if (finding.kind, finding.severity) == ("leak", "medium"):
        return "critical"
    return _SEVERITIES.get(finding.severity, "info")


def described(finding: Finding) -> str:
    holder = f", held by {finding.holder}" if finding.holder else ""
    return finding.title + holder + (f", at {finding.location}" if finding.location else "")


def _score(
    patterns: Sequence[MemoryPattern], insights: Sequence[PerformanceInsight]
) -> dict[str, Any]:
    # The one insight of high impact is growth, which may already count as a leak.
    leaks = any(pattern.pattern_type == "memory_leak" for pattern in patterns)
    severities = [pattern.severity for pattern in patterns]
    severities += ["warning" for insight in insights if insight.impact == "high" and not leaks]
    score = max(100 - sum(_PENALTIES[severity] for severity in severities), 0)
    grade, words = next(named for least, named in _GRADES.items() if score >= least)
    return {"score": score, "grade": grade, "description": words, "issues_found": len(severities)}


def optimization_report(
    results: Sequence[Any], patterns: list[MemoryPattern], insights: list[PerformanceInsight]
) -> dict[str, Any]:
    advice = [
        (_PRIORITIES[p.severity], p.pattern_type, p.description, p.suggestions) for p in patterns
    ]
    advice += [(i.impact, i.category, i.description, i.recommendations) for i in insights]
    advice.sort(key=lambda one: ("high", "medium", "low").index(one[0]))
    return {
        "summary": {
            "total_functions_analyzed": len({result.function_name for result in results}),
            "total_function_calls": len(results),
            "total_memory_allocated": sum(result.memory_allocated for result in results),
            "total_execution_time": sum(result.execution_time for result in results),
            "analysis_timestamp": results[-1].memory_after.timestamp if results else None,
        },
        "critical_issues": [asdict(p) for p in patterns if p.severity == "critical"],
        "high_impact_insights": [asdict(i) for i in insights if i.impact == "high"],
        "all_patterns": [asdict(pattern) for pattern in patterns],
        "all_insights": [asdict(insight) for insight in insights],
        "recommendations": [
            dict(zip(("priority", "category", "description", "suggestions"), one, strict=True))
            for one in advice
        ],
        "optimization_score": _score(patterns, insights),
    }
