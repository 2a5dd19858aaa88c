"""`stormlog diagnose`."""

import os
import platform
import time
from pathlib import Path
from typing import Annotated

import typer

from stormlog._base.text import printable, size
from stormlog._cli.doctor import survey
from stormlog._cli.options import ColumnsOption
from stormlog._cli.progress import progress
from stormlog._model.redaction.commands import value_of
from stormlog._plugins.load import load
from stormlog._readers.bundles.write import write_bundle
from stormlog._storage.write.user_files import unused

# The environment is not included, but for the settings that decide how memory is used.
_SETTINGS = ("PYTORCH_", "XLA_", "TF_GPU_", "TF_FORCE_", "JAX_PLATFORM", "MALLOC_", "STORMLOG_")
# An allocator refuses what it does not know, so these hold nothing else.
_ALLOCATOR_SETTINGS = ("_ALLOC_CONF", "_ALLOCATOR")


def diagnose(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="PATH", help="A recording, or any file that `analyze` reads.", readable=False
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The ZIP file to write.", readable=False
        ),
    ] = None,
    columns: ColumnsOption = None,
) -> None:
    """Write one file for a bug report, with user names, home paths and secrets left out."""
    with progress(f"Reading {path}"):
        recording = None if path is None else load(path, columns=columns)
    settings = {
        name: value if name.endswith(_ALLOCATOR_SETTINGS) else value_of(name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS) or name.endswith("_VISIBLE_DEVICES")
    }
    machine = {"platform": platform.platform(), "settings": settings, **survey(check=False)[0]}
    output = output or unused(f"stormlog-bundle-{time.strftime('%Y%m%d-%H%M%S')}.zip")
    with progress(f"Writing {output}"):
        write_bundle(output, machine, recording)
    print(printable(f"Wrote {output} ({size(output.stat().st_size)})."))
    if recording:
        print("It has the job's command, errors and some lines of its code. Look before you share.")
