# The data set is read into memory, shard by shard, and then trained on.
# expect: healthy
import time

import numpy as np

shards, started_s = [], time.monotonic()
for index in range(120):
    shards.append(np.full((512, 512), float(index)))
    time.sleep(0.02)
# A busy machine slows the loading more than the work, which must keep its share of the run.
for step in range(int(1.2 * (time.monotonic() - started_s) / 0.02)):
    (shards[step % 120][:4] @ shards[0]).sum()
    time.sleep(0.02)
