"""Stack shards of features."""

import time

import numpy as np

random = np.random.default_rng(0)
shards = []
for _ in range(60):
    shards.append(random.random((4096, 256)))
    time.sleep(0.03)
table = np.vstack(shards)
for _ in range(100):
    print(table[random.integers(len(table), size=4096)].mean(), len(shards))
    time.sleep(0.02)
