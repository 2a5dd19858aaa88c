"""Look ahead in a data loader for its largest batch, since that one sets the peak."""

import contextlib
import copy
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stormlog.plugin import patched_for_thread

# For how long to look while all batches are alike, and once they have differed.
_SECONDS = (1.0, 8.0)


@attrs.define(eq=False)
class Feed:
    """One pass over a data loader."""

    length: int | None
    taken: int = 0
    sizes: set[int] = attrs.field(factory=set)
    # It is given in place of each batch that was passed over, so that their number stays.
    largest: Any = None
    owed: int = 0


class Batches:
    def __init__(self) -> None:
        self.count, self.is_fetching = 0, False
        self._fetch: Callable[[Any], Any] = _BaseDataLoaderIter.__next__
        self._notes: dict[str, None] = {}
        self._searched: set[int] = set()
        self._latest: Callable[[], Any] = lambda: None

    def notes(self) -> Iterator[str]:
        yield from self._notes

    def left(self) -> int | None:
        """How many batches remain in the loader that gave the latest."""
        feed = _feed(iterator) if (iterator := self._latest()) is not None else None
        return None if not feed or feed.length is None else max(0, feed.length - feed.taken)

    def look_ahead(self) -> bool:
        """Whether a larger batch was found, which then comes next. Once for each data set."""
        if (iterator := self._latest()) is None or id(iterator._dataset) in self._searched:
            return False
        self._searched.add(id(iterator._dataset))
        feed, began = _feed(iterator), time.process_time()
        before = most = max(feed.sizes, default=0)
        with contextlib.suppress(StopIteration):
            while feed.taken + feed.owed != feed.length:
                if feed.owed and time.process_time() - began > _SECONDS[len(feed.sizes) > 1]:
                    self._note_the_rest(feed)
                    break
                # A real run would not hold one batch more.
                if most == before and feed.length is not None:
                    feed.largest = None
                batch = self._next(iterator)
                if most == before or max(feed.sizes) > most:
                    feed.largest, most = batch, max(feed.sizes)
                feed.owed += 1
                del batch
        return most > before

    def _note_the_rest(self, feed: Feed) -> None:
        if len(feed.sizes) > 1:
            self._notes[
                f"Batches vary in size. The largest of the first {feed.taken + feed.owed:,} was"
                " used, and a later one may be larger."
            ] = None

    def _next(self, iterator: Any) -> Any:
        before, self.is_fetching = self.is_fetching, True
        try:
            batch = self._fetch(iterator)
        finally:
            self.is_fetching = before
        _feed(iterator).sizes.add(_size(batch))
        return batch

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def fetch(iterator: Any) -> Any:
            feed = _feed(iterator)
            is_owed, feed.owed = feed.owed > 0, max(0, feed.owed - 1)
            batch = _renewed(feed.largest) if is_owed else self._next(iterator)
            feed.taken, self.count = feed.taken + 1, self.count + 1
            self._latest = weakref.ref(iterator)
            return batch

        with patched_for_thread(_BaseDataLoaderIter, "__next__", fetch):
            yield


def _feed(iterator: Any) -> Feed:
    if "_stormlog_feed" not in vars(iterator):
        length = None
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(iterator)
        iterator._stormlog_feed = Feed(length)
    feed: Feed = iterator._stormlog_feed
    return feed


def _renewed(batch: Any) -> Any:
    """The script may take a batch's container apart."""
    return batch if isinstance(batch, torch.Tensor) else copy.copy(batch)


def _size(batch: Any, depth: int = 4) -> int:
    """How many numbers its tensors hold."""
    if isinstance(batch, torch.Tensor):
        return int(batch.numel())
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        parts = getattr(batch, "__dict__", {}).values()
    return sum(_size(part, depth - 1) for part in parts) if depth else 0
