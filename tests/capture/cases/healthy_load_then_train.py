# The data set is read into memory, shard by shard, and then trained on.
# expect: healthy
import time

import numpy as np

shards = []
for index in range(120):
    shards.append(np.full((512, 512), float(index)))
    time.sleep(0.02)
for step in range(160):
    (shards[step % 120][:4] @ shards[0]).sum()
    time.sleep(0.02)
