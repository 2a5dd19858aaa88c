"""`stormlog inspect`."""

from typing import Annotated

import typer

from stormlog._base.blocks import Block, line
from stormlog._capture.attached import find_process
from stormlog._capture.inspection import ask
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._cli.progress import progress
from stormlog._model.inventory import inventory_blocks


def inspect(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The job, or its `stormlog run`.")],
    output_format: FormatOption = Format.text,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for an answer.")
    ] = 60.0,
) -> None:
    """Show what fills the memory of a job that is being recorded, right now."""
    with progress(f"Waiting for process {pid}"):
        inventories = sorted(ask(find_process(pid), timeout), key=lambda inventory: inventory.pid)
    blocks: list[Block] = []
    for inventory in inventories:
        blocks.append(line(f"Process {inventory.pid}", "title"))
        for block in inventory_blocks(inventory.devices, inventory.notes):
            blocks.append(block._replace(indent=block.indent + 2))
    print_result(output_format, inventories, blocks)
