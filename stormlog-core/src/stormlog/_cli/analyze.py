"""`stormlog analyze`."""

import gc
from enum import Enum
from typing import Annotated

import typer

from stormlog._analysis.report import analyze as analyze_recording
from stormlog._cli.options import (
    AcceptOption,
    ColumnsOption,
    Format,
    FormatOption,
    MoreRecordings,
    RecordingArgument,
    print_result,
)
from stormlog._cli.progress import progress
from stormlog._model.records import SEVERITIES
from stormlog._plugins.load import load
from stormlog._reports.layout import report_blocks

Threshold = Enum("Threshold", {name: name for name in SEVERITIES}, type=str)  # type: ignore[misc]


def analyze(
    path: RecordingArgument,
    more: MoreRecordings = None,
    output_format: FormatOption = Format.text,
    fail_on: Annotated[
        Threshold | None,
        typer.Option(case_sensitive=False, help="Exit 1 if a finding is this severe, or more."),
    ] = None,
    accept: AcceptOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Say what a recording, a log, a memory snapshot or a profile shows."""
    with progress(f"Reading {path}") as show:
        recording = load(path, *(more or ()), columns=columns)
        # It stays until the end, so the collector need not scan its millions of objects.
        gc.freeze()
        show(f"Analysing {path}")
        report = analyze_recording(recording, accept=accept or ())
    print_result(output_format, report, report_blocks(report))
    failing = SEVERITIES[SEVERITIES.index(fail_on.value) :] if fail_on else ()
    if any(finding.severity in failing and not finding.accepted for finding in report.findings):
        raise typer.Exit(1)
