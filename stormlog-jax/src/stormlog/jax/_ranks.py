"""Learn this process's rank, which JAX knows only after `jax.distributed.initialize`."""

import time
from typing import Any

from stormlog.plugin import Collector, Joined, Readings

# Seen any later than this, the moment is of no use to set a clock by.
_PROMPT_S = 1.0


class Rank(Collector):
    def __init__(self) -> None:
        self._distributed: Any = None
        self._looked_s = 0.0

    def start(self) -> None:
        self.sink.when_imported("jax._src.distributed", self._attach)

    def _attach(self, distributed: Any) -> None:
        self._distributed = distributed

    def sample(self) -> Readings:
        before_s, self._looked_s = self._looked_s, time.monotonic()
        state = self._distributed and self._distributed.global_state
        if state and state.client is not None and state.num_processes > 1:
            # The client is there first, and this once it has waited for all the others.
            met = getattr(state, "preemption_sync_manager", None) is not None
            together = met and self._looked_s - before_s < _PROMPT_S
            rank, size = int(state.process_id), int(state.num_processes)
            self.sink.declare(Joined(rank=rank, world_size=size, together=together))
            if met:
                self._distributed = None
        return {}

    def forked(self) -> None:
        # A rank's worker inherits its client, and is no rank.
        if self._distributed and self._distributed.global_state.client is not None:
            self._distributed = None
