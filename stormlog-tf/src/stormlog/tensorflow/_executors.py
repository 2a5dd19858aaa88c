"""Know whether any thread executes asynchronously. TensorFlow tells that only to the thread itself.

Such a thread's tensors have no shape until they are computed. To ask waits without letting go of
the interpreter, and so for ever if the operation is a Python function.
"""

import weakref
from typing import Any

from stormlog.plugin import FrameworkCollector, loaded

# An executor finishes its work before it lets go of its handle.
_handles: "weakref.WeakSet[Any]" = weakref.WeakSet()


def current_context() -> Any:
    return loaded("tensorflow.python.eager.context", "context_safe")()


def may_be_pending() -> bool:
    return bool(_handles) or current_context().is_async()


class Executors(FrameworkCollector):
    module_name = "tensorflow.python.eager.executor"
    measures = "whether TensorFlow executes asynchronously"

    def attach(self, module: Any) -> None:
        create, made = module.new_executor, self.guard(self._made)

        def create_and_note(enable_async: bool, *args: Any, **kwargs: Any) -> Any:
            executor = create(enable_async, *args, **kwargs)
            if enable_async:
                made(executor)
            return executor

        self.patch(module, "new_executor", create_and_note)
        # A recording may begin after the job has switched.
        if loaded("tensorflow.python.eager.context", "context_safe") and current_context():
            executor = getattr(current_context()._thread_local_data, "executor", None)
            if executor is not None and executor.is_async():
                self._made(executor)

    def _made(self, executor: Any) -> None:
        _handles.add(executor.handle())
