# Reading through a memory-mapped file raises the resident size, but the kernel can drop it.
# expect: healthy
import time

import numpy as np

rows = np.memmap("rows.bin", "float32", "w+", shape=(220, 2**18))
means = []
for row in rows:
    means.append(float(row.mean()))
    time.sleep(0.02)
