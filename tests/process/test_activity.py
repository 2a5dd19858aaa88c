"""Which thread has touched new memory, with real threads and pages."""

import mmap
import queue
import sys
import threading

import pytest

from stormlog._process.host.activity import ThreadActivity
from stormlog._process.threads import spawn
from support import MIB, in_a_fork

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def touch(pages):
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory[:: mmap.PAGESIZE] = b"x" * pages


class Worker:
    """A thread that does what it is given, and waits in between."""

    def __init__(self, start):
        self._work, self._done = queue.SimpleQueue(), queue.SimpleQueue()
        self.ended = start(self._serve)
        self.ident = self.do(threading.get_ident)

    def _serve(self):
        for work in iter(self._work.get, None):
            self._done.put(work())

    def do(self, work):
        self._work.put(work)
        return self._done.get()

    def end(self):
        self._work.put(None)
        assert self.ended.wait(60)


def of_the_job():
    return Worker(lambda serve: threading.Thread(target=serve, daemon=True).start())


def of_stormlog():
    return Worker(lambda serve: spawn(serve, print))


def our_own_faults_are_no_native_threads(activity, job, other, ours):
    job.do(lambda: touch(20))
    ours.do(lambda: touch(4000))
    return job.ident, 0


def nor_are_the_last_of_a_thread_that_has_ended(activity, job, other, ours):
    job.do(lambda: touch(4000))
    activity.busiest(0)
    ours.do(lambda: touch(4000))
    ours.end()
    return job.ident, 0


def nor_are_those_that_come_while_the_threads_are_read(activity, job, other, ours):
    job.do(lambda: touch(4000))
    activity.busiest(0)
    read = activity._gains
    activity._gains = lambda clocks: (read(clocks), touch(4000))[0]
    return job.ident, 0


def small_pages_count_and_time_does_not(activity, job, other, ours):
    job.do(lambda: touch(1000))
    other.do(lambda: (touch(100), sum(range(2_000_000))))
    return job.ident, 4 * MIB


def huge_pages_are_of_the_thread_that_took_the_time(activity, job, other, ours):
    job.do(lambda: (touch(32), sum(range(4_000_000))))
    other.do(lambda: touch(400))
    return job.ident, 64 * MIB


@pytest.mark.parametrize(
    "scene",
    [
        our_own_faults_are_no_native_threads,
        nor_are_the_last_of_a_thread_that_has_ended,
        nor_are_those_that_come_while_the_threads_are_read,
        small_pages_count_and_time_does_not,
        huge_pages_are_of_the_thread_that_took_the_time,
    ],
    ids=lambda scene: scene.__name__,
)
def test_a_rise_goes_to_the_thread_that_made_it(scene):
    def work():
        workers = of_the_job(), of_the_job(), of_stormlog()
        activity, tracer = ThreadActivity(threading.get_ident()), of_stormlog()
        found = []

        def play():
            # The first time, the fork's threads copy the pages that they write to.
            for worker in workers:
                worker.do(lambda: (touch(1), sum(range(9))))
            activity.busiest(0)
            expected, rise_bytes = scene(activity, *workers)
            found.extend((activity.busiest(rise_bytes), expected))

        tracer.do(play)
        return found

    found, expected = in_a_fork(work)
    assert found == expected
