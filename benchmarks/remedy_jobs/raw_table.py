"""Derive features from a table, and solve a regression on them."""

import time

import numpy as np
import pandas as pd


def main():
    random = np.random.default_rng(0)
    raw = pd.DataFrame({f"c{n}": random.random(3_000_000) for n in range(16)})
    features = raw[["c0", "c1", "c2"]].to_numpy(np.float32)
    columns = np.empty((24, len(features)))
    for power in range(24):
        columns[power] = features[:, power % 3] ** (power // 3)
        time.sleep(0.1)
    for _ in range(20):
        print((columns @ columns.T).trace())


main()
