import os
import sys
import time

time.sleep(float(sys.argv[1]))
print("done", flush=True)
os._exit(9)
