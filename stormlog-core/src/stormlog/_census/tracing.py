"""Have the job's running threads report their lines to a LineWatch, until it is over."""

import ctypes
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import CodeType, FrameType

from stormlog._base.lazy import loaded
from stormlog._census.lines import LineWatch
from stormlog._census.resizing import ResizingLines
from stormlog._frozen.gil import held
from stormlog._model.source import is_user_file
from stormlog._plugins.kit.patching import patched
from stormlog._process.interpreter import address_of, c_api, thread_states
from stormlog._process.raw_memory import word_at
from stormlog._process.stacks import callers, current_frames
from stormlog._process.threads import own_threads

Shield = Callable[[CodeType], object]
# The C function that a watched thread has before Python 3.12. `_Tracer` says why.
WATCHING_FUNCTION = "PySequence_Contains"

if sys.version_info >= (3, 12):
    # The ids that no debugger, coverage tool, profiler or optimizer has a claim on.
    _TOOL_IDS = (4, 3)

    @contextmanager
    def tracing(watch: LineWatch, shield: Shield) -> Iterator[None]:
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool = next((tool for tool in _TOOL_IDS if monitoring.get_tool(tool) is None), None)
        if tool is None:
            watch.close()
            yield
            return

        def report(is_leaving: bool) -> None:
            # In a forked child nobody else would switch this off.
            if watch.is_over:
                with suppress(ValueError):
                    monitoring.set_events(tool, 0)
            elif get_ident() not in own_threads:
                watch.see(sys._getframe(2), is_leaving)

        def on_line(code: CodeType, line: int) -> object:
            is_wanted = is_user_file(code.co_filename) or watch.is_named_in(code)
            return report(False) if is_wanted else monitoring.DISABLE

        def on_start(code: CodeType, offset: int) -> None:
            report(False)

        def on_leaving(code: CodeType, offset: int, value: object) -> None:
            report(True)

        callbacks: dict[int, Callable[..., object]] = {
            events.LINE: on_line,
            events.PY_START: on_start,
            events.PY_RETURN: on_leaving,
            events.PY_YIELD: on_leaving,
        }
        monitoring.use_tool_id(tool, "stormlog")
        try:
            for event, callback in callbacks.items():
                shield(callback.__code__)
                monitoring.register_callback(tool, event, callback)
            monitoring.set_events(tool, sum(callbacks))
            yield
        finally:
            watch.close()
            monitoring.set_events(tool, 0)
            for event in callbacks:
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

else:
    # Where a thread's state keeps its trace function and its id, in words.
    _TRACE_FUNCTION, _THREAD_ID = (9, 19) if sys.version_info >= (3, 11) else (8, 22)
    _SETTING_S = 0.05
    # While a window of allocations is open, the one in `sys` would end that.
    _settrace = sys.settrace

    class _Tracer:
        """`sys.settrace` reaches one thread only, and makes every frame keep copies of its locals.

        So the trace function is set through the C API. It is `PySequence_Contains`, which calls
        `__contains__` with the frame. Unlike a ctypes callback, that lets a KeyboardInterrupt by.
        """

        def __init__(self, watch: LineWatch) -> None:
            self.watch, self.resizing = watch, ResizingLines()

        def __contains__(self, frame: FrameType) -> bool:
            is_wanted = not (self.watch.is_over or get_ident() in own_threads)
            if is_wanted:
                self.watch.see(frame)
            # The names first, which spares nearly every line a call.
            if not is_wanted or ("resize" in frame.f_code.co_names and frame in self.resizing):
                _stop_tracing()
            return False

        def __call__(self, *event: object) -> None:
            """The job saved `sys.gettrace()`, and has put it back with `sys.settrace`."""
            _stop_tracing()

    def _stop_tracing() -> None:
        # Python 3.11 refuses while another thread's call is inside an audit hook. We come back.
        try:  # noqa: SIM105 - a compiler must meet no frame that is not shielded
            _settrace(None)
        except RuntimeError:
            pass

    def _set_trace(state: int, container: object) -> None:
        arguments = ctypes.c_size_t, ctypes.c_size_t, ctypes.py_object
        c_api("_PyEval_SetTrace", *arguments)(state, address_of(WATCHING_FUNCTION), container)

    def _with_new_threads(tracer: _Tracer) -> AbstractContextManager[None]:
        """A server may start one for each request.

        With `threading.settrace`, a refusal like that in `_stop_tracing` would end the thread.
        """
        cls = loaded("threading", "Thread")
        if (usual := getattr(cls, "_set_ident", None)) is None:
            return nullcontext()

        def set_ident_and_trace(thread: object) -> None:
            usual(thread)
            if not (sys.gettrace() or tracer.watch.is_over):
                with suppress(Exception):  # such as that refusal
                    _set_trace(c_api("PyThreadState_Get")(), tracer)

        return patched(cls, "_set_ident", set_ident_and_trace)

    def _free_states(resizing: ResizingLines) -> Iterator[int]:
        """A debugger's or coverage tool's threads are left alone.

        So are ours, where a trace function could start the job's garbage collection as they wake.
        """
        spared = {get_ident(), *own_threads}
        for thread, innermost in current_frames().items():
            if thread not in spared and any(map(resizing.__contains__, callers(innermost))):
                spared.add(thread)
        del innermost
        for state in thread_states():
            if not (word_at(state, _TRACE_FUNCTION) or word_at(state, _THREAD_ID) in spared):
                yield state

    @contextmanager
    def tracing(watch: LineWatch, shield: Shield) -> Iterator[None]:
        shield(_Tracer.__contains__.__code__)
        shield(_Tracer.__call__.__code__)
        shield(_stop_tracing.__code__)
        # On this thread first, to see that the build keeps the function where it is expected.
        _set_trace(own := c_api("PyThreadState_Get")(), ())
        found = word_at(own, _TRACE_FUNCTION), word_at(own, _THREAD_ID)
        _settrace(None)
        with ExitStack() as stack:
            # Each thread takes its trace function off itself, at its next line.
            stack.callback(watch.close)
            if found == (address_of(WATCHING_FUNCTION), get_ident()):
                tracer = _Tracer(watch)
                # No thread may end, or move on to another line, between being chosen and traced.
                with held(_SETTING_S):
                    stack.enter_context(_with_new_threads(tracer))
                    for state in _free_states(tracer.resizing):
                        _set_trace(state, tracer)
            yield
