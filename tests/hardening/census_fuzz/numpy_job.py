"""NumPy's arrays, and Python's own containers and buffers."""

import collections
import functools
import mmap
import threading
import weakref

import numpy as np


class Tagged(np.ndarray):
    pass


class Box:
    pass


class Job:
    def __init__(self, random):
        self.random = random
        self.arrays = [np.ones(8) for _ in range(8)]
        self.long = [np.ones(4) for _ in range(300)]
        self.tagged = Tagged(4)
        self.table, self.ordered = {}, collections.OrderedDict()
        self.queue, self.members = collections.deque(maxlen=300), set()
        self.bytes, self.box = bytearray(512), Box()
        self.cached = functools.lru_cache(maxsize=random.choice([8, None]))(np.ones)

    def _size(self):
        return self.random.randrange(1, 400)

    def resize(self):
        array = self.arrays.pop(0)
        self.arrays.append(np.ones(8))
        array.resize(self._size())
        return array.sum()

    def resize_in_a_long_list(self):
        self.long[self.random.randrange(len(self.long))].resize(self._size())

    def resize_an_attribute(self):
        self.box.array = np.ones(8)
        for _ in range(20):
            self.box.array.resize(self._size())

    def resize_a_subclass(self):
        self.tagged.resize(self._size())

    def views(self):
        base = np.arange(self._size() + 4)
        self.box.views = [base[1:], np.lib.stride_tricks.sliding_window_view(base, 3), base.data]
        return self.box.views[1].sum()

    def grow_a_bytearray(self):
        with memoryview(self.bytes) as self.box.view:
            total = sum(self.box.view)
        self.bytes[:] = bytes(self._size())
        return total

    def close_a_mapping(self):
        with mmap.mmap(-1, 4096) as self.box.mapping, memoryview(self.box.mapping) as self.box.view:
            return sum(self.box.view)

    def change_containers(self):
        for key in range(self._size()):
            self.table[key] = self.ordered[key] = np.ones(2)
            self.queue.append([key])
            self.members.add((key, str(key)))
        for key in range(self._size()):
            self.table.pop(key, None)
            self.ordered.pop(key, None)
            self.members.discard((key, str(key)))
        return len(self.table), len(self.members)

    def change_attributes(self):
        for index in range(self._size() % 40):
            setattr(self.box, f"a{index}", [index])
            setattr(Box, f"b{index}", [index])
        if self.random.random() < 0.3:
            self.box = Box()

    def sort(self):
        self.long.sort(key=lambda array: array.size)
        return len(self.long)

    def build_from_generators(self):
        self.box.built = tuple(np.ones(1) for _ in range(self._size()))
        self.box.zipped = list(zip(self.box.built, (str(n) for n in range(400)), strict=False))
        return len(self.box.zipped)

    def use_a_cache(self):
        if self.random.random() < 0.1:
            self.cached.cache_clear()
        return sum(self.cached(self._size()).size for _ in range(20))

    def suspend_a_generator(self):
        def rows():
            for size in range(1, 30):
                row = np.ones(size)
                yield size
                row.resize(size + 1)

        self.box.rows = rows()
        return sum(self.box.rows)

    def keep_an_error(self):
        try:
            np.ones(self._size()).reshape(401)
        except ValueError as error:
            self.box.error = error

    def free_at_once(self):
        self.box.dropped = np.ones(self._size())
        alive = weakref.ref(self.box.dropped)
        sum(range(2000))
        del self.box.dropped
        return alive() is None

    def use_threads(self):
        threads = [
            threading.Thread(target=lambda: self.queue.extend(np.ones(n) for n in range(50)))
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
