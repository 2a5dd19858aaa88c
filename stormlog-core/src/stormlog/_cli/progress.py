"""A spinner on standard error, for work that turns out to be long and has somebody watching."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stormlog._base.text import printable

_QUIET_S = 1.0
_REDRAWS_PER_S = 4


@contextmanager
def progress(words: str, *, at_once: bool = False) -> Iterator[Callable[[str], object]]:
    """Yields a function that changes the words. Print results after the block, not inside it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda words: None
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from stormlog._reports.terminal import console

    screen = console(stderr=True)
    bar = Progress(
        SpinnerColumn("line" if screen.options.ascii_only else "dots"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=screen,
        transient=True,
        refresh_per_second=_REDRAWS_PER_S,
        disable=not screen.is_interactive,
    )
    task = bar.add_task(printable(words))
    timer = threading.Timer(_QUIET_S, bar.start)
    timer.start()
    if at_once:
        bar.start()
    try:
        yield lambda words: bar.update(task, description=printable(words))
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
