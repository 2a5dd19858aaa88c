"""Write one file for a bug report: this machine, a recording and what it shows."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stormlog._analysis.report import analyze
from stormlog._base.errors import StormlogError
from stormlog._model.recording import Recording
from stormlog._process.host.identity import host_name
from stormlog._readers.bundles.anonymous import Anonymiser
from stormlog._readers.bundles.read import MACHINE_FILE
from stormlog._readers.bundles.saving import documents, encoded, sample_files
from stormlog._readers.plain_pickle import NotPlainError, load_plain


def write_bundle(output: Path, machine: dict[str, Any], recording: Recording | None) -> None:
    """Unpacked, a bundle is a recording with two more files. A failure leaves no file behind."""
    try:
        file = output.open("xb")
    except FileExistsError:
        raise StormlogError(f"{output} already exists. Name a new file with -o.") from None
    except OSError as error:
        raise StormlogError(f"Cannot write {output}: {error.strerror}.") from None
    try:
        with file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in _members(machine, recording):
                archive.writestr(name, content)
    except BaseException as error:
        os.unlink(output)
        if isinstance(error, OSError):
            raise StormlogError(f"Cannot write {output}: {error.strerror}.") from None
        raise


def _members(machine: dict[str, Any], recording: Recording | None) -> Iterator[tuple[str, bytes]]:
    files, snapshots, hosts = {MACHINE_FILE: machine}, {}, [host_name()]
    if recording:
        files |= {"report.json": analyze(recording).to_dict(), **documents(recording)}
        snapshots = dict(_snapshots(recording))
        hosts += [source.manifest.host for source in recording._sources]
    anonymous = Anonymiser([files, snapshots], hosts)
    for name, document in files.items():
        yield name, encoded(name, anonymous(document))
    if recording:
        yield from sample_files(recording)
    for name, snapshot in snapshots.items():
        yield anonymous(name), pickle.dumps(anonymous(snapshot), protocol=4)


def _snapshots(recording: Recording) -> Iterator[tuple[str, Any]]:
    """The flight recorder's. What cannot be read cannot be cleaned, and is left out."""
    for path in sorted(recording.path.glob("*/*.pickle")):
        try:
            snapshot, damage = load_plain(path.read_bytes())
        except (NotPlainError, OSError):
            continue
        if not damage:
            yield path.relative_to(recording.path).as_posix(), snapshot
