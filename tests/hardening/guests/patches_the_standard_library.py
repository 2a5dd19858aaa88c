import contextlib
import sys
import time
from unittest import mock

names = ["time.monotonic", "time.time", "time.sleep", "time.thread_time", "time.perf_counter"]
names += [f"os.{name}" for name in ("open", "read", "write", "close", "getpid", "stat", "lstat")]
names += ["os.listdir", "os.path.exists", "builtins.open", "json.dumps"]
sleep, kept = time.sleep, []
sleep(0.8)
with contextlib.ExitStack() as stack:
    mocks = {name: stack.enter_context(mock.patch(name)) for name in names}
    sleep(float(sys.argv[1]))
    calls = {name: patched.call_count for name, patched in mocks.items() if patched.call_count}
print(calls, "done")
