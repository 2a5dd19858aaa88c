import sys
import time

times = []
for _ in range(int(float(sys.argv[1]) * 10)):
    times.append(time.time())
    time.sleep(0.1)
assert max(times) - min(times) > 10**7
print("done")
