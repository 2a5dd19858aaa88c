"""Record what torch.compile compiles, from the report that Dynamo makes of each compilation.

Dynamo's public callbacks name no function, are erased by `torch.compiler.reset()`, and are not
called at the recompile limit. Its logs would have to be switched on, which the job would see.
"""

import re
import sys
from collections import OrderedDict
from typing import Any

from stormlog.plugin import (
    Compilation,
    Definition,
    FrameworkCollector,
    Unmeasured,
    callers,
    user_location,
)
from stormlog.torch._guards import ADVICE, explain

# Dynamo hands each report to these. The second is older, and a setting can switch it off.
_REPORT_READERS = ("add_compilation_metrics_to_chromium", "log_compilation_event")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_AT_LIMIT = re.compile(r"(?:recompile|cache) ?_?(?:size_)?limit", re.IGNORECASE)
_MOST_FUNCTIONS = 4096


class Compilations(FrameworkCollector):
    module_name, measures = "torch._dynamo.utils", "torch.compile's compilations"

    def __init__(self) -> None:
        # By Dynamo's frame id. Reports of a backward pass, or of the limit, name no function.
        self._functions: OrderedDict[str, Definition] = OrderedDict()

    def attach(self, utils: Any) -> None:
        name = next((name for name in _REPORT_READERS if hasattr(utils, name)), None)
        if name is None:
            self.sink.declare(
                Unmeasured(what=self.measures, reason="this PyTorch does not report them")
            )
            return
        record, read = self.guard(self._record), getattr(utils, name)

        def record_and_read(metrics: Any) -> Any:
            record(metrics)
            return read(metrics)

        self.patch(utils, name, record_and_read)

    def _record(self, metrics: Any) -> None:
        fields = vars(metrics)
        if fields.get("is_runtime"):
            return
        frame_id = str(fields.get("compile_id")).rpartition("/")[0]
        failure = f"{fields.get('fail_type')} {fields.get('fail_reason')}"
        gave_up = not fields.get("co_name") and bool(_AT_LIMIT.search(failure))
        backward = fields.get("is_forward") is False and not gave_up
        if not (gave_up or backward or fields.get("has_guarded_code", fields.get("co_name"))):
            return
        function = self._function(frame_id, fields)
        cause, detail = (None, None) if backward else self._difference(frame_id, function, fields)
        self._functions[frame_id] = function
        if len(self._functions) > _MOST_FUNCTIONS:
            self._functions.popitem(last=False)
        duration_us = fields.get("duration_us")
        duration_s = duration_us / 1e6 if duration_us else fields.get("entire_frame_compile_time_s")
        self.sink.emit(
            Compilation(
                subject=f"{function.name} (backward)" if backward else function.name,
                duration_s=None if gave_up else duration_s,
                location=user_location(),
                defined_at=function.defined_at,
                # A backward pass follows from its forward pass, which alone should be blamed.
                library=backward or function.is_library,
                cause=cause,
                detail=detail,
                advice=ADVICE.get(cause or ""),
                gave_up=gave_up,
            )
        )

    def _function(self, frame_id: str, fields: dict[str, Any]) -> Definition:
        name, file = fields.get("co_name"), fields.get("co_filename")
        if not name:
            return self._functions.get(frame_id, Definition("a function"))
        if file and file.endswith("external_utils.py") and (wrapped := _wrapped_function()):
            return wrapped
        # The code after a graph break has the break's line, so each part is counted by itself.
        while resumed := _RESUMED.fullmatch(name):
            name = resumed[1]
        return Definition(name, file, fields.get("co_firstlineno"))

    def _difference(
        self, frame_id: str, function: Definition, fields: dict[str, Any]
    ) -> tuple[str | None, str | None]:
        if reason := fields.get("recompile_reason"):
            return explain(reason)
        if "recompile_reason" not in fields:
            what = "why torch.compile compiles a function again, and when it gives up"
            self.sink.declare(Unmeasured(what=what, reason="this PyTorch does not report it"))
        elif function in self._functions.values():
            return "new_function", "its code object is new, or torch.compiler.reset() was called"
        return None, None


def _wrapped_function() -> Definition | None:
    """What the job compiled, when Dynamo had to put a function of its own around it."""
    for frame in callers(sys._getframe(1)):
        if "fn" in frame.f_code.co_freevars and frame.f_code.co_filename.endswith("eval_frame.py"):
            # The snapshot that this leaves holds the call's arguments, as the frame does anyway.
            target = frame.f_locals.get("fn")
            return None if target is None else Definition.of(target, "forward")
    return None
