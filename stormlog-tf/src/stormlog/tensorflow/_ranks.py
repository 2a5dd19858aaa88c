"""Learn this worker's rank from its strategy, as a script may set TF_CONFIG only once it runs."""

from typing import Any

from stormlog.plugin import FrameworkCollector, Joined


class Rank(FrameworkCollector):
    module_name, measures = "tensorflow.python.eager.context", "TensorFlow's rank"

    def is_started(self, contexts: Any) -> bool:
        context = contexts.context_safe()
        return bool(context and context._collective_ops_server_def)

    def read(self, contexts: Any) -> None:
        context = contexts.context_safe()
        if not (context and context._collective_ops_server_def and context._initialized):
            return
        self.module, server = None, context._collective_ops_server_def
        counts = {job.name: len(job.tasks) for job in server.cluster.job}
        kinds = ("chief", "worker")
        workers = [(kind, index) for kind in kinds for index in range(counts.get(kind, 0))]
        if len(workers) > 1 and (task := (server.job_name, server.task_index)) in workers:
            # With a coordination service, the context starts only once every worker has come.
            service = server.default_session_config.experimental.coordination_config.service_type
            rank = workers.index(task)
            self.sink.emit(Joined(rank=rank, world_size=len(workers), together=bool(service)))
