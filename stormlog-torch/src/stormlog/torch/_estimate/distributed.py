"""Let one process stand for a rank of a distributed job."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    yield
