# Generation extends a key-value cache token by token, and starts afresh with each prompt.
# expect: healthy
import time

import numpy as np

for tokens in (50, 70, 40, 60, 75):
    cache = np.zeros((0, 256, 512))
    for _ in range(tokens):
        cache = np.concatenate([cache, np.ones((1, 256, 512))])
        time.sleep(0.005)
