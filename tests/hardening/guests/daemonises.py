import os
import sys
import time
from pathlib import Path

folder = Path.cwd()
print("done", flush=True)
if os.fork():
    sys.exit()
os.setsid()
if os.fork():
    os._exit(0)
os.chdir("/")
os.umask(0)
os.closerange(0, 1024)
standard = [os.open(os.devnull, os.O_RDWR) for _ in range(3)]
time.sleep(float(sys.argv[1]))
(folder / "draft").write_text(f"{os.getpid()} {'finished' if standard == [0, 1, 2] else standard}")
(folder / "draft").rename(folder / "result")
