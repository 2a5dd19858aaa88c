"""Our threads raise the collector's threshold for moments, and the job's own always comes back."""

import subprocess
import sys

# Under a trace function, threads can change places between any two lines.
RACE = """
import gc, random, sys, threading, time
from stormlog._process import garbage

def give_way(frame, event, argument):
    time.sleep(0)
    return give_way

def wake_and_sleep(seed):
    rooms = random.Random(seed)
    for _ in range(1000):
        garbage.postpone(rooms.choice([garbage.FEW, garbage.MANY]) + rooms.randrange(999))
        garbage.resume()

gc.set_threshold(100)
threading.settrace(give_way)
threads = [threading.Thread(target=wake_and_sleep, args=[seed]) for seed in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(gc.get_threshold()[0])
"""


def test_threads_that_overtake_each_other_leave_the_jobs_threshold():
    ended = subprocess.run(
        [sys.executable, "-c", RACE], capture_output=True, text=True, timeout=120
    )
    assert (ended.stdout, ended.stderr) == ("100\n", "")
