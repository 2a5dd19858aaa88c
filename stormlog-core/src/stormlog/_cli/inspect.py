"""`stormlog inspect`."""

import json
from typing import Annotated

import typer

from stormlog._capture.attached import find_process
from stormlog._cli.options import Format, FormatOption
from stormlog._cli.progress import progress


def inspect(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The job, or its `stormlog run`.")],
    output_format: FormatOption = Format.text,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for an answer.")
    ] = 60.0,
) -> None:
    """Ask a recorded job what fills its memory right now."""
    from stormlog._capture.inspection import ask
    from stormlog._reports.terminal import console, text

    with progress(f"Waiting for process {pid}"):
        inventories = sorted(ask(find_process(pid), timeout), key=lambda inventory: inventory.pid)
    if output_format is Format.json:
        print(json.dumps([inventory.to_dict() for inventory in inventories], indent=2))
        return
    target = console()
    for inventory in inventories:
        target.print(text(f"Process {inventory.pid}", "bold"))
        for line in (*repr(inventory).split("\n"), ""):
            target.print(text(f"  {line}".rstrip()), soft_wrap=True)
