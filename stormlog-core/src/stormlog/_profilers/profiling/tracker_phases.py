"""The named phases of one session of a tracker."""

import itertools
import threading
from collections.abc import Callable
from typing import Any


class PhaseHandle:
    """A phase that has begun."""

    def __init__(self, scope: dict[str, Any], end: Callable[["PhaseHandle"], None]) -> None:
        self._scope, self._end = scope, end
        self.name, self.scope_id, self.path = scope["name"], scope["scope_id"], tuple(scope["path"])
        self.phase_path = " / ".join(self.path)
        self.closed = False

    def close(self) -> None:
        """End the phase. A second call does nothing."""
        if not self.closed:
            self.closed = True
            self._end(self)

    def __enter__(self) -> "PhaseHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PhaseStacks:
    def __init__(self, record: Callable[["PhaseStacks", str, dict[str, Any]], None]) -> None:
        self._record = record
        self._open: list[PhaseHandle] = []
        self._sequence = itertools.count(1)

    def enter(self, session_id: str, name: str, attributes: dict[str, Any]) -> PhaseHandle:
        if not (isinstance(name, str) and (name := name.strip())):
            raise ValueError("A phase's name must be a non-empty string.")
        thread, number = threading.current_thread(), next(self._sequence)
        ident = thread.ident
        own = [outer for outer in self._open[:] if outer._scope["thread_id"] == ident]
        parent = own[-1] if own else None
        path = [*(parent.path if parent else ()), name]
        scope = {
            "action": "enter",
            "name": name,
            "path": path,
            "depth": len(path),
            "scope_id": f"{session_id}:{number}",
            "parent_scope_id": parent and parent.scope_id,
            "thread_id": ident,
            "thread_name": thread.name,
            "sequence": number,
            "attributes": attributes,
        }
        self._open.append(handle := PhaseHandle(scope, self._exit))
        self._record(self, f"Phase entered: {handle.phase_path}", scope)
        return handle

    def _exit(self, handle: PhaseHandle) -> None:
        self._open.remove(handle)
        scope = {**handle._scope, "action": "exit", "sequence": next(self._sequence)}
        self._record(self, f"Phase exited: {handle.phase_path}", scope)
