"""`stormlog analyze`."""

import gc
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from stormlog._analysis.report import Report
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
from stormlog._model.recording import Recording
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
    _, report = analysed([path, *(more or ())], columns, accept)
    print_result(output_format, report, report_blocks(report))
    failing = SEVERITIES[SEVERITIES.index(fail_on.value) :] if fail_on else ()
    if any(finding.severity in failing and not finding.accepted for finding in report.findings):
        raise typer.Exit(1)


def analysed(
    paths: list[Path], columns: str | None, accept: list[str] | None
) -> tuple[Recording, Report]:
    with progress(f"Reading {paths[0]}") as show:
        recording = load(*paths, columns=columns)
        # It stays until the end, so the garbage collector need not scan its millions of objects.
        gc.freeze()
        show(f"Analysing {paths[0]}")
        return recording, analyze_recording(recording, accept=accept or ())
