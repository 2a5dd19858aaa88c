# A weak dictionary keyed by the event loop holds the root task, which holds the loop. So every run
# that uses a worker thread is kept, with its result.
# After https://github.com/agronholm/anyio/issues/1203.
# expect: leak needs=anyio==4.14.1 holder=_run_vars library=anyio
# fixed: anyio==4.15.0
import time

import anyio
import anyio.to_thread
import numpy as np


def read_shard(number):
    return np.full((256, 1024), number, dtype=np.float32)  # blame


async def fetch(number):
    return await anyio.to_thread.run_sync(read_shard, number)  # blame


total = 0.0
for number in range(280):
    shard = anyio.run(fetch, number)  # blame
    total += float(np.sqrt(shard).mean())
    time.sleep(0.04)
