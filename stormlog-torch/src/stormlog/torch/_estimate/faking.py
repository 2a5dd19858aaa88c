"""Put PyTorch in the state in which a job runs on fake tensors."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator

from stormlog.plugin import patched
from stormlog.torch._estimate import distributed, gpu, lazy
from stormlog.torch._estimate.functions import Functions
from stormlog.torch._estimate.operations import Operations

# The estimate that is under way, if there is one.
running: list[Operations] = []


@contextlib.contextmanager
def faking(operations: Operations, has_gpu: Callable[[], bool] = lambda: True) -> Iterator[None]:
    running.append(operations)
    try:
        with (
            _quiet(),
            operations.roles.watching(),
            gpu.pretended(has_gpu),
            distributed.pretended(),
            lazy.pretended(),
            Functions(operations).installed(),
            operations.fake_mode,
            operations,
        ):
            yield
    finally:
        running.clear()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide what PyTorch would say of our hooks, and its log of an error that it also raises."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    with warnings.catch_warnings(), patched(log, "disabled", True):
        warnings.filterwarnings("ignore", message=".*when there are global hooks on modules")
        yield
