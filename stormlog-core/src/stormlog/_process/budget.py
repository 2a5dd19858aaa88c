"""A time allowance for costly measurements."""

from collections.abc import Iterator
from contextlib import contextmanager

from stormlog._process.originals import time


class Budget:
    """Starts with `initial_s` of CPU time, and earns `share` of each second up to that."""

    def __init__(self, *, initial_s: float, share: float) -> None:
        self._share = share
        self._credit_s = self._ceiling_s = initial_s
        self._updated_s = time.monotonic()

    @property
    def credit_s(self) -> float:
        now_s = time.monotonic()
        earned_s = (now_s - self._updated_s) * self._share
        self._credit_s, self._updated_s = min(self._ceiling_s, self._credit_s + earned_s), now_s
        return self._credit_s

    def charge(self, seconds: float) -> None:
        self._credit_s = self.credit_s - seconds

    @contextmanager
    def spend(self) -> Iterator[None]:
        started_s = time.thread_time()
        try:
            yield
        finally:
            self.charge(time.thread_time() - started_s)
