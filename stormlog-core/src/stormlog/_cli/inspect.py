"""`stormlog inspect`."""

from typing import Annotated

import typer

from stormlog._base.blocks import Block, line
from stormlog._capture.attached import find_process
from stormlog._capture.inspection import ask
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._cli.progress import progress
from stormlog._model.looks import DEFAULT_ROWS, MOST_ROWS


def inspect(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The job, or its `stormlog run`.")],
    holder: Annotated[
        str | None,
        typer.Argument(
            metavar="HOLDER",
            help="A name to look into, as Stormlog prints it, such as 'self.cache in main()'.",
            show_default=False,
        ),
    ] = None,
    top: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=MOST_ROWS, help="How many of its children to list."),
    ] = DEFAULT_ROWS,
    output_format: FormatOption = Format.text,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for an answer.")
    ] = 60.0,
) -> None:
    """Show what fills the memory of a recorded job, or one of its holders, right now."""
    with progress(f"Waiting for process {pid}"):
        answers = ask(find_process(pid), timeout, holder, top)
        inventories = sorted(answers, key=lambda inventory: inventory.pid)
    blocks: list[Block] = []
    for inventory in inventories:
        blocks.append(line(f"Process {inventory.pid}", "title"))
        for block in inventory.blocks():
            blocks.append(block._replace(indent=block.indent + 2))
    print_result(output_format, inventories, blocks)
