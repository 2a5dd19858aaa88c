"""`stormlog report`."""

from functools import partial

from stormlog._cli.analyze import analysed
from stormlog._cli.export import OutputOption, destination, say_written
from stormlog._cli.options import AcceptOption, ColumnsOption, MoreRecordings, RecordingArgument
from stormlog._cli.progress import progress
from stormlog._plugins.export import write_safely
from stormlog._reports.plugin import check_needs, write


def report(
    path: RecordingArgument,
    more: MoreRecordings = None,
    output: OutputOption = None,
    accept: AcceptOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Write the findings and the charts as one HTML file, which opens offline."""
    check_needs("html")
    recording, found = analysed([path, *(more or ())], columns, accept)
    with destination(output, path, "html") as target, progress(f"Writing {target}"):
        write_safely(recording, target, partial(write, "html", report=found), "The report")
    say_written(target)
