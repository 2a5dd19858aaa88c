import os
import sys
import threading
import time
import warnings

os.mkdir("gone")
os.chdir("gone")
os.rmdir("../gone")
os.environ.clear()
sys.path.clear()
warnings.simplefilter("error")
threading.stack_size(2**18)
sys.setrecursionlimit(60)
held = b"x" * 100 * 2**20
time.sleep(float(sys.argv[1]))
print("done", flush=True)
sys.stdout.close()
sys.stderr = None
