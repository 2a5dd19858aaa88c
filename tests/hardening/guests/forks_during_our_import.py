import os
import signal
import sys
import time
from pathlib import Path

Path("slow.py").write_text("import time\ntime.sleep(0.5)\nvalue = 3\n")
sys.path.insert(0, os.getcwd())
if threads := sys.modules.get("stormlog._process.threads"):
    threads.spawn(lambda: __import__("slow"), print)
    while "slow" not in sys.modules:
        time.sleep(0.001)
if not (pid := os.fork()):
    signal.alarm(20)
    print(__import__("slow").value, flush=True)
    os._exit(0)
print(os.waitpid(pid, 0)[1], "done")
time.sleep(0.6)
