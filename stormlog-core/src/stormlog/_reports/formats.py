"""The formats that show an analysis, and what each needs installed."""

from pathlib import Path

from stormlog._analysis.report import Report, analyze
from stormlog._base.errors import StormlogError
from stormlog._base.lazy import check_installed
from stormlog._model.recording import Recording

_NEEDS = {"html": ("plotly", "jinja2"), "png": ("matplotlib",), "svg": ("matplotlib",)}


def check_needs(name: str) -> None:
    try:
        if name in _NEEDS:
            check_installed(*_NEEDS[name])
    except ImportError as error:
        raise StormlogError(str(error)) from None


def write_view(name: str, recording: Recording, path: Path, report: Report | None = None) -> None:
    check_needs(name)
    report = report or analyze(recording)
    if name == "html":
        from stormlog._reports.html.page import write_page

        write_page(recording, report, path)
    elif name == "perfetto":
        from stormlog._reports.perfetto import write_trace

        write_trace(recording, report, path)
    else:
        from stormlog._reports.picture import write_picture

        write_picture(recording, report, path, name)
