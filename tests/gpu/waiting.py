"""For a job that `support.run_job` has started."""

import time

import stormlog


def await_readings():
    """Wait until each device has been read twice more, and return the recording's time then."""
    deadline = time.monotonic() + 60

    def last_read():
        recording = stormlog.load("recording")
        names = ("used_bytes", "driver_bytes", "allocated_bytes", "pinned_bytes")
        read_s = [each.times_s[-1] for name in names for each in recording.timelines(name)]
        return min(read_s, default=0.0), recording.duration_s

    # The files lag behind, so the first may be of a reading from before this call.
    for _ in range(2):
        _, now_s = last_read()
        while (read_s := last_read()[0]) <= now_s:
            assert time.monotonic() < deadline, "no reading came"
            time.sleep(0.25)
    return float(read_s)
