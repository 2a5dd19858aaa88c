import ctypes
import sys
import time

time.sleep(0.3)
# Longer than a collector may take before it counts as hung.
print(ctypes.PyDLL(None).sleep(max(int(float(sys.argv[1])), 4)), "done")
time.sleep(0.6)
