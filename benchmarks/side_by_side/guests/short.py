"""short.py TOOL SECONDS [MODULE]: import next to nothing, sleep, and wait for the input's end."""

import os
import sys
import time

import launch

tool, seconds, *modules = sys.argv[1:]
for module in modules:
    __import__(module)
_, finish = launch.start(tool)
time.sleep(float(seconds))
print(os.getpid(), flush=True)
sys.stdin.read()
finish()
