import ctypes
import resource
import sys
import time

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
time.sleep(float(sys.argv[1]))
print("done", flush=True)
ctypes.string_at(0)
