"""Know whether any thread executes asynchronously. TensorFlow tells that only to the thread itself.

Such a thread's tensors have no shape until they are computed. To ask waits without letting go of
the interpreter, and so for ever if the operation is a Python function.
"""

import weakref
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._plugins.kit.collector import needed_for, when_imported
from stormlog.plugin import Collector

_WHAT = "whether TensorFlow executes asynchronously"

# An executor finishes its work before it lets go of its handle.
_handles: "weakref.WeakSet[Any]" = weakref.WeakSet()


def current_context() -> Any:
    return loaded("tensorflow.python.eager.context", "context_safe")()


def may_be_pending() -> bool:
    return bool(_handles) or current_context().is_async()


class Executors(Collector):
    def __init__(self) -> None:
        self._module: Any = None

    def start(self) -> None:
        when_imported(self.sink, "tensorflow.python.eager.executor", self._attach, _WHAT)

    @needed_for(_WHAT)
    def _attach(self, module: Any) -> None:
        create, made = module.new_executor, self.sink.guard(self._made)

        def create_and_note(enable_async: bool, *args: Any, **kwargs: Any) -> Any:
            executor = create(enable_async, *args, **kwargs)
            if enable_async:
                made(executor)
            return executor

        self._module, self._original, self._hook = module, create, create_and_note
        module.new_executor = create_and_note
        # A recording may begin after the job has switched.
        if loaded("tensorflow.python.eager.context", "context_safe") and current_context():
            executor = getattr(current_context()._thread_local_data, "executor", None)
            if executor is not None and executor.is_async():
                self._made(executor)

    @needed_for(_WHAT)
    def _made(self, executor: Any) -> None:
        _handles.add(executor.handle())

    def stop(self) -> None:
        if self._module and self._module.new_executor is self._hook:
            self._module.new_executor = self._original
