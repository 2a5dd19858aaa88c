"""A process of its own that runs the trials, and clears up after them however `fit` ends.

It has its own session, so that neither Ctrl+C nor a signal to our group reaches a job's handlers.
It learns that `fit` is gone when its standard input ends.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

from stormlog._base.errors import StormlogError, describe

if TYPE_CHECKING:
    from stormlog._cli.fit.run import Order, Run

# With our own search path, so that no file in the job's folder is imported by mistake.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

RunTrial = Callable[["Order", Callable[["Run"], object]], "Run"]


@contextmanager
def keeper() -> Iterator[RunTrial]:
    """Yields a function that runs one trial, and shows its progress meanwhile."""
    process = subprocess.Popen(
        [sys.executable, "-c", _START, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def run(order: "Order", show: Callable[["Run"], object]) -> "Run":
        assert process.stdin
        assert process.stdout
        _send(process.stdin, order)
        answers: Iterator[Run | str] = _received(process.stdout)
        for news in answers:
            if isinstance(news, str):
                raise StormlogError(news)
            if news.end:
                return news
            show(news)
        raise StormlogError("The process that runs the trials has died.")

    # So that nothing is left by the time that we have exited.
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield run
    finally:
        signal.signal(signal.SIGTERM, earlier)
        process.communicate()


def serve() -> None:
    from stormlog._cli.fit.family import adopt_orphans
    from stormlog._cli.fit.run import Runner

    adopt_orphans()
    asked, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", 0)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
    cancel = threading.Event()

    def listen() -> None:
        for order in _received(asked):
            orders.put(order)
        cancel.set()
        orders.put(None)

    threading.Thread(target=listen, daemon=True).start()
    while (order := orders.get()) and not cancel.is_set():
        try:
            _send(answers, Runner(order, lambda run: _send(answers, run), cancel).run())
        except StormlogError as error:
            _send(answers, str(error))
        except OSError as error:
            _send(answers, f"Cannot run a trial: {describe(error)}")


def _send(pipe: IO[bytes], message: object) -> None:
    with suppress(BrokenPipeError):
        pipe.write(pickle.dumps(message))
        pipe.flush()


def _received(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)
