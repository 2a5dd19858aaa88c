# A replay buffer is allocated once, and its pages become resident as it is written.
# expect: healthy
import time

import numpy as np

replay = np.zeros((400, 512, 256))
for step in range(280):
    replay[step] = 1.0
    time.sleep(0.02)
