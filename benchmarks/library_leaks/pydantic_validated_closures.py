# A validator, in Rust, hides the function that it calls from the garbage collector. A cycle through
# it is never freed, and here each one holds a tenant's table.
# After https://github.com/pydantic/pydantic-core/pull/1100.
# expect: leak needs=pydantic==2.5.2,pydantic-core==2.14.5 cause=native library=pydantic_core
# fixed: pydantic==2.6.0,pydantic-core==2.16.1
import gc
import time

import numpy as np
from pydantic import validate_call


class Tenant:
    def __init__(self, number):
        self.table = np.full((256, 1024), number, dtype=np.float32)  # blame

        @validate_call  # blame
        def score(row: int):
            return float(self.table[row].sum())

        self.score = score


for number in range(240):
    Tenant(number).score("3")  # blame
    if number % 4 == 0:
        gc.collect()
    time.sleep(0.04)
