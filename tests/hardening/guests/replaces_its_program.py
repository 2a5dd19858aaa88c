import os
import signal
import sys
import time

time.sleep(0.3)
print(sorted(os.listdir("/proc/self/fd")), signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
if len(sys.argv) < 4:
    os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
os.execle("/bin/sh", "sh", "-c", "echo done; exit 4", {})
