"""Learn this process's rank, which JAX knows only after `jax.distributed.initialize`."""

from typing import Any

from stormlog.plugin import FrameworkCollector, Joined


class Rank(FrameworkCollector):
    module_name, measures = "jax._src.distributed", "JAX's rank"

    def is_started(self, distributed: Any) -> bool:
        return distributed.global_state.client is not None

    def read(self, distributed: Any) -> None:
        state = distributed.global_state
        if state.client is not None and state.num_processes > 1:
            # The client is there first, and this once it has waited for all the others.
            met = getattr(state, "preemption_sync_manager", None) is not None
            rank, size = int(state.process_id), int(state.num_processes)
            self.sink.declare(Joined(rank=rank, world_size=size, together=met))
            if met:
                self.module = None
