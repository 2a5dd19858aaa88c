import sys
import time

import stormlog

with stormlog.phase("work"):
    held = b"x" * 200 * 2**20
    time.sleep(float(sys.argv[1]))
print("done")
