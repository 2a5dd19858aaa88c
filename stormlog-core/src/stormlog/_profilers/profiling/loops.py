"""Profile a training or an inference loop, one region for each epoch and each batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from stormlog._profilers.profiling.series_profiler import SeriesProfiler
from stormlog._profilers.profiling.ticker import check_positive


def _passes(data: Any, epochs: int, steps: int | None) -> Iterator[Iterable[Any]]:
    """Each epoch's batches. Nothing is drawn from `data` before a step needs it."""
    is_factory = callable(data) and not (isinstance(data, Iterable) or hasattr(data, "__getitem__"))
    replayed = isinstance(data, Iterator) and epochs > 1
    stored: list[Any] = []

    def storing() -> Iterator[Any]:
        for batch in islice(data, steps):
            stored.append(batch)
            yield batch

    for epoch in range(epochs):
        if replayed:
            yield stored if epoch else storing()
        else:
            yield islice(data() if is_factory else data, steps)


def train(
    profiler: SeriesProfiler[Any],
    step: Callable[[Any], object],
    data: Any,
    epochs: int,
    steps_per_epoch: int | None,
) -> None:
    for name, count in (("epochs", epochs), ("steps_per_epoch", steps_per_epoch or 0)):
        if count < 0:
            raise ValueError(f"{name} must be >= 0, not {count}")
    had_batches = False
    with profiler.profile_context("training"):
        for epoch, batches in enumerate(_passes(data, epochs, steps_per_epoch)):
            with profiler.profile_context(f"epoch_{epoch}"):
                taken = _each(profiler, "step", step, batches)
            if had_batches and not taken:
                raise ValueError(
                    f"The data was exhausted before epoch {epoch}. Give something that can be"
                    " iterated again, or a function that returns a new iterator each time."
                )
            had_batches |= taken > 0


def infer(
    profiler: SeriesProfiler[Any], predict: Callable[[Any], object], data: Any, batch_size: int
) -> None:
    check_positive("batch_size", batch_size)
    with profiler.profile_context("inference"):
        _each(profiler, "inference_batch", predict, batches_of(data, batch_size))


def batches_of(data: Any, size: int) -> Iterable[Any]:
    """Slices of an array, or of a mapping of arrays. Anything else is taken to hold batches."""
    if isinstance(data, Mapping):
        columns = zip(*(batches_of(column, size) for column in data.values()), strict=True)
        return (dict(zip(data, parts, strict=True)) for parts in columns)
    if hasattr(data, "shape"):
        return (data[start : start + size] for start in range(0, data.shape[0], size))
    return data  # type: ignore[no-any-return]


def _each(
    profiler: SeriesProfiler[Any], name: str, work: Callable[[Any], object], batches: Iterable[Any]
) -> int:
    count = 0
    for count, batch in enumerate(batches, 1):
        with profiler.profile_context(f"{name}_{count - 1}"):
            work(batch)
    return count
