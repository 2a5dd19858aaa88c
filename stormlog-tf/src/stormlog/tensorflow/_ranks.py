"""Learn this worker's rank from its strategy, as a script may set TF_CONFIG only once it runs."""

from typing import Any

from stormlog._plugins.kit.collector import needed_for, when_imported
from stormlog.plugin import Collector, Joined, Readings

_WHAT = "TensorFlow's rank"


class Rank(Collector):
    def __init__(self) -> None:
        self._contexts: Any = None

    def start(self) -> None:
        when_imported(self.sink, "tensorflow.python.eager.context", self._attach, _WHAT)

    def _attach(self, contexts: Any) -> None:
        self._contexts = contexts

    def _context(self) -> Any:
        context = self._contexts and self._contexts.context_safe()
        return context if context and context._collective_ops_server_def else None

    @needed_for(_WHAT)
    def sample(self) -> Readings:
        context = self._context()
        if context is None or not context._initialized:
            return {}
        self._contexts, server = None, context._collective_ops_server_def
        counts = {job.name: len(job.tasks) for job in server.cluster.job}
        kinds = ("chief", "worker")
        workers = [(kind, index) for kind in kinds for index in range(counts.get(kind, 0))]
        if len(workers) > 1 and (task := (server.job_name, server.task_index)) in workers:
            # With a coordination service, the context starts only once every worker has come.
            service = server.default_session_config.experimental.coordination_config.service_type
            rank = workers.index(task)
            self.sink.emit(Joined(rank=rank, world_size=len(workers), together=bool(service)))
        return {}

    @needed_for(_WHAT)
    def forked(self) -> None:
        # A worker's child inherits its context, and is no rank.
        if self._context():
            self._contexts = None
