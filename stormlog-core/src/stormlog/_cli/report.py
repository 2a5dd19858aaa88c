"""`stormlog report`."""

from functools import partial

from stormlog._analysis.report import analyze as analyze_recording
from stormlog._cli.export import OutputOption, destination, say_written
from stormlog._cli.options import AcceptOption, ColumnsOption, MoreRecordings, RecordingArgument
from stormlog._cli.progress import progress
from stormlog._plugins.load import load


def report(
    path: RecordingArgument,
    more: MoreRecordings = None,
    output: OutputOption = None,
    accept: AcceptOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Write the verdict and the charts as one HTML file, which opens offline."""
    from stormlog._plugins.export import write_safely
    from stormlog._reports.formats import check_needs, write_view

    check_needs("html")
    with destination(output, path, "html") as target, progress(f"Reading {path}") as show:
        recording = load(path, *(more or ()), columns=columns)
        show(f"Analysing {path}")
        found = analyze_recording(recording, accept=accept or ())
        show(f"Writing {target}")
        write_safely(recording, target, partial(write_view, "html", report=found), "The report")
    say_written(target)
