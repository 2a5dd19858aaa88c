"""Open whatever Stormlog can read: a recording, or a file that a reader knows."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from stormlog._base.errors import StormlogError, describe
from stormlog._model.format import MANIFEST_FILE, RUN_FILE
from stormlog._model.recording import Recording
from stormlog._plugins.discovery import Plugin, discover
from stormlog._storage.foreign.input import Input
from stormlog._storage.foreign.reader import Reader
from stormlog._storage.read.reader import read_folder


def load(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], columns: str | None = None
) -> Recording:
    """Read a recording, even one that is being written or was cut short, or another tool's file.

    "-" is standard input. `columns` names those of a table with no header, with commas between.
    Several recordings, or a folder of them, are joined if they are parts of one job.
    """
    path = Path(path)
    try:
        if more or os.path.isfile(path / RUN_FILE):
            return read_folder(path, *map(Path, more))
        with ExitStack() as stack:
            return _read(Input(path, stack, columns))
    except OSError as error:
        raise StormlogError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except MemoryError:
        pass  # what was read so far is freed with the exception
    raise StormlogError(f"Cannot read {path}: there is not enough memory to hold it.")


def _read(source: Input) -> Recording:
    folder = source.path.parent
    for recording in (folder, folder.parent):
        ours = source.path.name == RUN_FILE or (folder / MANIFEST_FILE).is_file()
        # An allocator snapshot in a recording is worth opening alone.
        if ours and (recording / RUN_FILE).is_file() and source.path.suffix != ".pickle":
            raise StormlogError(f"{source.name} is not a recording. Did you mean {recording}?")
    plugins = discover()
    readers = [(p, reader) for p in plugins for reader in p.gather("stormlog_readers", Reader)]
    for plugin, reader in sorted(readers, key=lambda pair: pair[1].last_resort):
        if plugin.attempt(partial(reader.recognises, source)):
            return _read_with(plugin, reader, source)
    if source.path.is_dir():
        return read_folder(source.path)
    if source._damage:
        raise StormlogError(f"Cannot read {source.name}: {source._damage[0]}.")
    if not source.head:
        raise StormlogError(f"Cannot read {source.name}: it is empty.")
    kinds = "".join(f", {reader.name}" for _, reader in readers)
    failures = "".join(f" Plugin {p.name} failed: {p.failure}" for p in plugins if p.failure)
    raise StormlogError(
        f"{source.name} is not a recording, and of no other known kind: it starts with"
        f" {source.head[:8]!r}. Known kinds: recording{kinds}.{failures}"
    )


def _read_with(plugin: Plugin, reader: Reader, source: Input) -> Recording:
    try:
        recording = reader.read(source)
        if not isinstance(recording, Recording):
            raise TypeError(f"read gave a {type(recording).__name__}, not Recording")
    except (StormlogError, OSError, MemoryError):
        raise
    except Exception as error:  # a plugin's code
        raise StormlogError(
            f"Cannot read {source.name} as {reader.name}: plugin {plugin.name} failed:"
            f" {describe(error)}"
        ) from error
    return recording
