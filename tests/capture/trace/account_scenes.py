"""The host's accounts, on real memory. Each scene takes its samples itself, in a fork of its own.

They start from a new process, since the garbage of other tests could be freed in their midst.
"""

import ctypes
import json
import mmap
from functools import partial
from pathlib import Path

import numpy as np

from stormlog._capture.trace.accounts import Accounts
from stormlog._capture.trace.sites import IMPORTS, Site
from stormlog._process.host.levels import resident_now
from stormlog.plugin import PeakPart
from support import MIB, in_a_fork

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


class Job:
    def __init__(self):
        self.start()

    def start(self):
        self.accounts, self._sites = Accounts(resident_now(), IMPORTS), {}

    def sample(self, name, *, means=1.0, is_still_there=True, level=None):
        site = self._sites.setdefault(name, Site(PeakPart(holder=name)))
        self.accounts.move_to(level or resident_now(), site, means, lambda: is_still_there)

    def mib(self):
        sizes = {part.holder: round(part.bytes / MIB / 8) * 8 for part in self.accounts.parts()}
        return {name: size for name, size in sizes.items() if name and size}


def take(mib, touched=1.0):
    address = ctypes.c_void_p(libc.malloc(mib * MIB))
    fill(address, mib * touched)
    return address


def fill(address, mib):
    ctypes.memset(address, 1, int(mib * MIB))


def old_memory_is_freed_first(job, folder):
    gradients = take(64)
    job.sample("gradients")
    take(96)
    job.sample("state")
    libc.free(gradients)
    job.sample("next")
    return {"state": 96}


def a_block_is_filled_after_its_last_sample(job, folder):
    block = take(128, touched=0.25)
    job.sample("first")
    fill(block, 128)
    take(64, touched=0.5)
    job.sample("second")
    return {"first": 128, "second": 32}


def libraries_have_many_variables_at_the_start(job, folder):
    (folder / "library").write_bytes(bytes(MIB // 2))
    with open(folder / "library", "rb") as file:
        job.libraries = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) for _ in range(64)]
    for variables in job.libraries:
        variables[:] = bytes(len(variables))
    job.start()
    return a_block_is_filled_after_its_last_sample(job, folder)


def a_block_goes_between_a_sample_and_its_look(job, folder):
    block = take(64)
    job.sample("brief")
    take(32)
    level = resident_now()
    libc.free(block)
    job.sample("next", level=level)
    return {"brief": 64, "next": 32}


def a_block_is_filled_between_a_sample_and_its_look(job, folder):
    block = take(64, touched=0.25)
    level = resident_now()
    fill(block, 64)
    job.sample("filler", level=level)
    job.sample("next")
    return {"filler": 64}


def the_job_has_moved_on_from_a_full_block_by_its_look(job, folder):
    block = take(64, touched=0.25)
    level = resident_now()
    fill(block, 64)
    job.sample("filler", level=level, is_still_there=False)
    job.sample("next")
    return {"filler": 64}


def another_block_is_made_between_a_sample_and_its_look(job, folder):
    take(32)
    level = resident_now()
    take(64)
    job.sample("first", level=level, is_still_there=False)
    job.sample("second")
    return {"first": 32, "second": 64}


def a_new_block_gets_the_place_of_a_freed_one(job, folder):
    old = take(64)
    job.sample("old")
    libc.free(old)
    assert take(64, touched=0.5).value == old.value
    job.sample("new")
    return {"new": 32}


def the_job_moves_on_during_a_look(job, folder):
    block = take(128, touched=0.25)
    job.sample("the line before", is_still_there=False)
    fill(block, 64)
    job.sample("its own line")
    return {"its own line": 64}


def an_untouched_block_waits_for_the_line_that_fills_it(job, folder):
    block = take(64, touched=0)
    job.sample("unrelated")
    fill(block, 32)
    job.sample("filler")
    return {"filler": 32}


def with_no_look_a_fall_comes_off_the_newest(job, folder):
    take(64)
    job.sample("kept")
    brief = take(96)
    job.sample("brief", means=0)
    libc.free(brief)
    job.sample("next", means=0)
    return {"kept": 64}


def a_block_is_replaced_between_two_looks(job, folder):
    old = take(64)
    job.sample("old")
    libc.free(old)
    job.sample("next", means=0)
    assert take(64).value == old.value
    job.sample("new")
    return {"new": 64}


def numpy_splits_its_block_for_huge_pages(job, folder):
    job.array = np.empty(128 * MIB, "u1")
    job.array[: 32 * MIB] = 1
    job.sample("first")
    job.array[:] = 1
    job.sample("second")
    return {"first": 128}


def mapped_weights_are_trained(job, folder):
    (folder / "weights").write_bytes(bytes(64 * MIB))
    with open(folder / "weights", "rb") as file:
        job.weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    job.sample("load")
    job.weights[:: mmap.PAGESIZE] = b"x" * (64 * MIB // mmap.PAGESIZE)
    job.sample("step")
    return {"load": 64}


SCENES = [
    old_memory_is_freed_first,
    a_block_is_filled_after_its_last_sample,
    libraries_have_many_variables_at_the_start,
    a_block_goes_between_a_sample_and_its_look,
    a_block_is_filled_between_a_sample_and_its_look,
    the_job_has_moved_on_from_a_full_block_by_its_look,
    another_block_is_made_between_a_sample_and_its_look,
    a_new_block_gets_the_place_of_a_freed_one,
    the_job_moves_on_during_a_look,
    an_untouched_block_waits_for_the_line_that_fills_it,
    with_no_look_a_fall_comes_off_the_newest,
    a_block_is_replaced_between_two_looks,
    numpy_splits_its_block_for_huge_pages,
    mapped_weights_are_trained,
]


def played(scene):
    job = Job()
    expected = scene(job, Path.cwd())
    total = sum(part.bytes for part in job.accounts.parts())
    return job.mib(), expected, total / job.accounts.level.bytes


found, expected, shares = {}, {}, {}
for scene in SCENES:
    name = scene.__name__
    found[name], expected[name], shares[name] = in_a_fork(partial(played, scene))
print(json.dumps([found, expected, shares]))
