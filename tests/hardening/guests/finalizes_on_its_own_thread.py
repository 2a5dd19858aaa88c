"""As Tk's objects must be: it aborts the process if another thread collects one."""

import gc
import sys
import threading
import time

# A recorder that is slow to start may still have the threshold raised.
raised = getattr(sys.modules.get("stormlog._process.garbage"), "_raised", ())
while (thresholds := gc.get_threshold())[0] in raised:
    time.sleep(0.003)
threads = set()
gc.callbacks.append(lambda phase, details: threads.add(threading.get_ident()))


class Cycle:
    def __init__(self):
        self.itself = self


# By the clock, since on a busy machine a longer leak would get a forecast on stderr.
kept, leaks_until_s = [], time.monotonic() + 3
for _ in range(int(max(float(sys.argv[1]), 3) * 100)):
    for _ in range(23):
        Cycle()
    # A leak, so that there are censuses too.
    if time.monotonic() < leaks_until_s:
        kept.append(b"x" * 2**19)
    time.sleep(0.01)
usual = 0
for _ in range(100):
    usual += gc.get_threshold() == thresholds
    time.sleep(0.003)
print(threads == {threading.get_ident()}, gc.isenabled(), usual > 20, "done")
