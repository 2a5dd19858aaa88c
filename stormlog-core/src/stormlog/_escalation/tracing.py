"""Have the job's running threads report their lines to a LineWatch, until it is over."""

import ctypes
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, repeat, takewhile
from types import CodeType, FrameType

from stormlog._escalation.lines import LineWatch
from stormlog._source import is_user_file
from stormlog._threads import own_threads

Shield = Callable[[CodeType], object]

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
            return report(False) if is_user_file(code.co_filename) else monitoring.DISABLE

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

    class _Tracer:
        """`sys.settrace` reaches one thread only, and makes every frame keep copies of its locals.

        So the trace function is set through the C API. It is `PySequence_Contains`, which calls
        `__contains__` with the frame. Unlike a ctypes callback, that lets a KeyboardInterrupt by.
        """

        def __init__(self, watch: LineWatch) -> None:
            self._watch = watch

        def __contains__(self, frame: FrameType) -> bool:
            if self._watch.is_over or get_ident() in own_threads:
                sys.settrace(None)
            else:
                self._watch.see(frame)
            return False

        def __call__(self, *event: object) -> None:
            """The job saved `sys.gettrace()`, and has put it back with `sys.settrace`."""
            sys.settrace(None)

    def _api(name: str, *arguments: type) -> Callable[..., int]:
        return ctypes.PYFUNCTYPE(ctypes.c_size_t, *arguments)((name, ctypes.pythonapi))

    def _thread_states() -> Iterator[int]:
        """Lazy and all C, so that no thread can end between being listed and being used."""
        word = ctypes.c_size_t
        first = map(_api("PyInterpreterState_ThreadHead", word), [_api("PyInterpreterState_Get")()])
        return takewhile(
            bool, accumulate(chain(first, repeat(0)), _api("PyThreadState_Next", word, word))
        )

    def _word(state: int, index: int) -> int:
        return ctypes.c_size_t.from_address(state + index * ctypes.sizeof(ctypes.c_size_t)).value

    def _free_states(own: int) -> set[int]:
        """A debugger's or coverage tool's threads are left alone.

        So are ours, where a trace function could start the job's garbage collection as they wake.
        """
        ours = own_threads if _word(own, _THREAD_ID) == get_ident() else ()
        return {
            state
            for state in list(_thread_states())
            if not (
                state == own or _word(state, _TRACE_FUNCTION) or _word(state, _THREAD_ID) in ours
            )
        }

    @contextmanager
    def tracing(watch: LineWatch, shield: Shield) -> Iterator[None]:
        shield(_Tracer.__contains__.__code__)
        shield(_Tracer.__call__.__code__)
        set_trace = _api("_PyEval_SetTrace", ctypes.c_size_t, ctypes.c_size_t, ctypes.py_object)
        contains = ctypes.cast(ctypes.pythonapi.PySequence_Contains, ctypes.c_void_p).value
        # On this thread first, to see that the build keeps the function where it is expected.
        own = _api("PyThreadState_Get")()
        set_trace(own, contains, ())
        is_expected = _word(own, _TRACE_FUNCTION) == contains
        sys.settrace(None)
        try:
            if is_expected:
                states = filter(_free_states(own).__contains__, _thread_states())
                list(map(set_trace, states, repeat(contains), repeat(_Tracer(watch))))
            yield
        finally:
            # Each thread takes its trace function off itself, at its next line.
            watch.close()
