import ctypes
import itertools
import os
import sys
import time

import stormlog

# So that the recorder is often in the middle of a write.
if sampler := sys.modules.get("stormlog._sampling.sampler"):
    sampler.FLUSH_S, sampler._FLUSH_LAG_S, sampler._HUNG_AFTER_FLUSHES = 0.002, 0, 10**6
    time.sleep(0.6)

# The worst case: it keeps the GIL, so no other thread learns in time that its file is gone.
libc = ctypes.PyDLL(None)
end = time.monotonic() + float(sys.argv[1])
faults, counts = set(), itertools.cycle((1, 8))
while time.monotonic() < end:
    stormlog.step()
    for descriptor in range(3, 256):
        libc.close(descriptor)
    own = [libc.memfd_create(b"own", 0) for _ in range(next(counts))]
    sum(range(2000))
    for descriptor in own:
        try:
            os.write(descriptor, b"mine")
            if os.pread(descriptor, 100, 0) != b"mine":
                faults.add("written to")
        except OSError:
            faults.add("closed")
print(faults, "done")
