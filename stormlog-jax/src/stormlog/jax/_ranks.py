"""Learn this process's rank, which JAX knows only after `jax.distributed.initialize`."""

from typing import Any

from stormlog._plugins.kit.collector import needed_for, when_imported
from stormlog.plugin import Collector, Joined, Readings

_WHAT = "JAX's rank"


class Rank(Collector):
    def __init__(self) -> None:
        self._distributed: Any = None

    def start(self) -> None:
        when_imported(self.sink, "jax._src.distributed", self._attach, _WHAT)

    def _attach(self, distributed: Any) -> None:
        self._distributed = distributed

    @needed_for(_WHAT)
    def sample(self) -> Readings:
        state = self._distributed and self._distributed.global_state
        if state and state.client is not None and state.num_processes > 1:
            # The client is there first, and this once it has waited for all the others.
            met = getattr(state, "preemption_sync_manager", None) is not None
            rank, size = int(state.process_id), int(state.num_processes)
            self.sink.declare(Joined(rank=rank, world_size=size, together=met))
            if met:
                self._distributed = None
        return {}

    @needed_for(_WHAT)
    def forked(self) -> None:
        # A rank's worker inherits its client, and is no rank.
        if self._distributed and self._distributed.global_state.client is not None:
            self._distributed = None
