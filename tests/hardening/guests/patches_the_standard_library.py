import contextlib
import sys
import time
from unittest import mock

names = ["time.monotonic", "time.time", "time.sleep", "time.thread_time", "time.perf_counter"]
names += [f"os.{name}" for name in ("open", "read", "write", "close", "getpid", "stat", "lstat")]
names += ["os.listdir", "os.readlink", "os.replace", "os.path.exists"]
names += ["builtins.open", "json.dumps"]
sleep, kept = time.sleep, []
recorders = getattr(sys.modules.get("stormlog._capture.recorder"), "active", ())
if recorders:
    from stormlog._sampling.prometheus.latest import Poster
sleep(0.8)
with contextlib.ExitStack() as stack:
    mocks = {name: stack.enter_context(mock.patch(name)) for name in names}
    # What a recorder does only now and then: begin a segment, and post its metrics.
    for recorder in recorders:
        recorder.writer._writer.segment_bytes = 1
        recorder.sampler.observers.append(Poster(recorder.sampler, "."))
    sleep(float(sys.argv[1]))
    calls = {name: patched.call_count for name, patched in mocks.items() if patched.call_count}
print(calls, "done")
