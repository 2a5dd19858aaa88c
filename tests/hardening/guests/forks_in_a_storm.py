import os
import sys
import time

# So that the recorder is often in the middle of a write.
if sampler := sys.modules.get("stormlog._sampling.sampler"):
    sampler.FLUSH_S, sampler._FLUSH_LAG_S, sampler._HUNG_AFTER_FLUSHES = 0.002, 0, 10**6
    time.sleep(0.6)

end = time.monotonic() + float(sys.argv[1])
codes, forks = set(), 0
while time.monotonic() < end:
    forks += 1
    if not (pid := os.fork()):
        time.sleep(0.005)
        # Some leave as a program does, through the exit handlers.
        (os._exit if forks % 8 else sys.exit)(7)
    codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
print(codes, "done")
