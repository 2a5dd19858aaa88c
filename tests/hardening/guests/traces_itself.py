import collections
import sys
import threading
import time
import tracemalloc

seen = collections.Counter()


def trace(frame, event, argument):
    seen[frame.f_code.co_name, event] += 1
    return trace


def leak(kept):
    kept.append(b"x" * 4 * 2**20)
    time.sleep(0.05)


kept = []
tracemalloc.start()
threading.settrace(trace)
sys.settrace(trace)
for _ in range(50):
    leak(kept)
print(sys.gettrace() is trace, sys.getprofile())
sys.settrace(None)
own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
print(sorted(seen.items()), own.statistics("lineno")[0].size // 2**20, "done")
