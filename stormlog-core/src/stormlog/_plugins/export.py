"""Write a recording in another format, through whichever plugin knows it."""

import os
from collections.abc import Callable
from pathlib import Path

from stormlog._base.errors import StormlogError, describe
from stormlog._model.format import RUN_FILE
from stormlog._model.interfaces import Exporter
from stormlog._model.recording import Recording
from stormlog._plugins.discovery import discover
from stormlog._plugins.load import load
from stormlog._process.threads import within
from stormlog._storage.write.user_files import drafted

_TIMEOUT_S = 30.0
_TIMEOUT_PER_READING_S = 1e-4


def export(
    recording: Recording | str | os.PathLike[str], output: str | os.PathLike[str], *, to: str
) -> None:
    """Write `output` in the format `to`. A failure leaves an earlier file there untouched."""
    plugins = discover()
    exporters = {
        exporter.name: (plugin, exporter)
        for plugin in plugins
        for exporter in plugin.gather("stormlog_exporters", Exporter)
    }
    if to not in exporters:
        failures = "".join(f" Plugin {p.name} failed: {p.failure}" for p in plugins if p.failure)
        raise StormlogError(
            f"No exporter writes {to!r}. Installed: {', '.join(sorted(exporters))}.{failures}"
        )
    plugin, exporter = exporters[to]
    loaded = recording if isinstance(recording, Recording) else load(recording)
    write_safely(loaded, output, exporter.write, f"Plugin {plugin.name}")


def write_safely(
    recording: Recording,
    output: str | os.PathLike[str],
    write: Callable[[Recording, Path], object],
    writer: str,
) -> None:
    """Have `write` make a draft that then takes the place of `output`. Errors name the `writer`."""
    target = Path(output)
    # Unlike Path's methods, os.path's raise nothing for a name that cannot exist.
    if os.path.isdir(target):
        raise StormlogError(f"{output} is a folder. Name a file to write.")
    real, folder = Path(os.path.realpath(target)), recording.path.resolve()
    if real == folder:
        raise StormlogError(f"{output} is the file that is being read. Write it elsewhere.")
    if real == folder / RUN_FILE or real.parent.parent == folder:
        raise StormlogError(f"{output} lies among the recording's own files. Write it elsewhere.")

    readings = sum(len(timeline.values) for timeline in recording.timelines())
    try:
        with drafted(target) as draft:
            within(_TIMEOUT_S + readings * _TIMEOUT_PER_READING_S, lambda: write(recording, draft))
            if not os.path.exists(draft):
                raise StormlogError(f"{writer} failed: it wrote no file.")
    except (BrokenPipeError, StormlogError):
        raise
    except Exception as error:  # a plugin's code
        if isinstance(error, OSError) and error.strerror:
            raise StormlogError(f"Cannot write {output}: {error.strerror}.") from None
        raise StormlogError(f"{writer} failed: {describe(error)}") from error
