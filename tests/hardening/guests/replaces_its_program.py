import os
import signal
import sys
import time
from contextlib import nullcontext

time.sleep(0.3)
# In the middle of a write the recorder has a file open.
recorder = sys.modules.get("stormlog._capture.recorder")
with recorder.active[0].sampler._writing if recorder else nullcontext():
    descriptors = sorted(os.listdir("/proc/self/fd"))
print(descriptors, signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
if len(sys.argv) < 4:
    os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
os.execle("/bin/sh", "sh", "-c", "echo done; exit 4", {})
