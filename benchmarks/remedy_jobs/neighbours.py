"""Find each point's nearest neighbour."""

import numpy as np

points = np.random.default_rng(0).random((10_000, 256))


def nearest(queries):
    scores = queries @ points.T
    return np.argsort(scores, axis=1)[:, -2].copy()


print(nearest(points).sum())
