# A cache with a limit is still filling when the job ends.
# expect: healthy
import functools
import time

import numpy as np


@functools.lru_cache(maxsize=400)
def tile(index):
    return np.full((256, 512), float(index))


for index in range(230):
    tile(index).mean()
    time.sleep(0.02)
