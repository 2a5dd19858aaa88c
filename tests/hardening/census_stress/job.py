"""A seeded job that counts on CPython to finalize what it drops at once, and on its own thread."""

import fcntl
import mmap
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

# Something for a census to walk through, and a leak for it to trace.
index = {f"class{c}": [{"id": n, "box": [n, n]} for n in range(30)] for c in range(30)}
history = []
state = SimpleNamespace(slots={})
local = threading.local()
counts = {"signals": 0, "forks": 0}


def count(what):
    counts[what] += 1


os.register_at_fork(before=lambda: count("forks"))


def keep_a_while(rng, thing):
    """Leave it where a census finds it, and return what drops it."""
    holder = rng.choice([state.slots, vars(state), globals()])
    holder["kept"] = rng.choice([lambda it=thing: it, [thing], SimpleNamespace(parts={1: thing})])
    del thing
    time.sleep(rng.choice([0, 0.0005, 0.002]))
    return lambda: holder.pop("kept") and None


@contextmanager
def quiet():
    local.is_quiet = True
    try:
        yield
    finally:
        local.is_quiet = False


def generator(rng):
    def stream():
        with quiet():
            yield 1

    def started():
        items = stream()
        next(items)
        return items

    keep_a_while(rng, started())()
    return local.is_quiet


def file(rng):
    def written(text):
        log = open("log.txt", "w")  # noqa: SIM115 - it is closed by being dropped
        log.write(text)
        return log

    keep_a_while(rng, written(str(rng.random())))()
    with open("log.txt") as log:
        return log.read()


def file_lock(rng):
    def locked():
        lock = open("lock", "w")  # noqa: SIM115 - it is closed by being dropped
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock

    keep_a_while(rng, locked())()
    locked()


def pipe(rng):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    keep_a_while(rng, os.fdopen(writing, "wb"))()
    with os.fdopen(reading, "rb", buffering=0) as rest:
        return rest.read()


def lock(rng):
    # Only the thread that took it can release it.
    mutex = threading.RLock()

    class Guard:
        def __init__(self):
            mutex.acquire()

        def __del__(self):
            mutex.release()

    keep_a_while(rng, Guard())()
    return "unlocked" in repr(mutex)


def weak_reference(rng):
    threads, watchers = [], []

    def watched():
        thing = np.ones(100)
        watchers.append(weakref.ref(thing, lambda _: threads.append(threading.get_ident())))
        return thing

    keep_a_while(rng, watched())()
    return watchers[0](), threads == [threading.get_ident()]


def buffer(rng):
    shard, text = mmap.mmap(-1, 4096), bytearray(1000)
    keep_a_while(rng, [np.frombuffer(shard, "u1"), memoryview(text)])()
    shard.close()
    text.clear()
    state.rows = np.ones(8)
    time.sleep(0.001)
    # From Python 3.14 NumPy refuses to resize an attribute, even in a job that runs alone.
    if sys.version_info >= (3, 14):
        rows = vars(state).pop("rows")
        rows.resize(16)
        return rows.size
    state.rows.resize(16)
    return state.rows.size


def handled_error(rng):
    watchers = []

    def fail():
        batch = np.ones(100)
        watchers.append(weakref.ref(batch))
        time.sleep(0.001)
        raise MemoryError

    try:
        fail()
    except MemoryError:
        time.sleep(0.002)
    return watchers[0]()


def fork(rng):
    before, code = dict(counts), rng.randrange(100)
    if not (pid := os.fork()):
        os._exit(code)
    ended, status = os.wait()
    while counts["signals"] == before["signals"]:
        time.sleep(0.001)
    try:
        others = os.wait()
    except ChildProcessError:
        others = None
    return ended == pid, os.waitstatus_to_exitcode(status), others


def tuples(rng):
    return len(tuple(token for token in range(rng.randrange(20_000))))


def evaluation(rng):
    torch = sys.modules["torch"]

    def predictions():
        with torch.no_grad():
            yield state.model(torch.ones(8, 64))

    def started():
        items = predictions()
        next(items)
        return items

    keep_a_while(rng, started())()
    return torch.is_grad_enabled()


def training(rng):
    torch, total = sys.modules["torch"], 0
    for _ in range(rng.randrange(1, 12)):
        total += state.model(torch.full((8, 64), rng.random())).mean()
    total.backward()
    norms = []
    for p in state.model.parameters():
        norms.append(p.grad.norm().item())
        gradient = weakref.ref(p.grad)
        p.grad = None
        norms.append(gradient())
    return norms


def run(seed, steps):
    """What it prints."""
    rng, operations = random.Random(seed), [generator, file, file_lock, pipe, lock, tuples]
    operations += [weak_reference, buffer, handled_error, fork]
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)]
        state.model = torch.nn.Sequential(*layers)
        operations += [evaluation, training] * 4
    counts.update(signals=0, forks=0)
    signal.signal(signal.SIGCHLD, lambda *_: count("signals"))
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)
    lines = []
    for operation in rng.choices(operations, k=steps):
        history.append(np.ones(2**11))
        lines.append(f"{operation.__name__}: {operation(rng)} {counts} {sys.getswitchinterval()}")
    return "\n".join(lines)
