"""job.py TOOL WORKLOAD [ARGUMENT]: work for as many seconds as each line of input says.

It answers with the clocks' advance. A line that ends with "hooks" is worked under cProfile.
"""

import cProfile
import json
import os
import sys
import time
from contextlib import suppress

import launch
import workloads

MONITORING = getattr(sys, "monitoring", None)


def is_traced():
    return bool(sys.gettrace() or (MONITORING and any(map(MONITORING.get_tool, range(6)))))


def hooks_s(profile):
    """The time in Stormlog's own functions. The profiler's cost makes it too high."""
    folders = tuple(getattr(sys.modules.get("stormlog"), "__path__", ()))
    entries = profile.getstats()
    return sum(each.inlinetime for each in entries if each.code.co_filename.startswith(folders))


class Turns:
    def __init__(self, tool):
        self._tools_threads, self._finish = launch.start(tool)
        self._end_s = self._start = self._profile = None

    def _cpu_s(self):
        """The process's CPU time, and that of each thread that is the job's."""
        ours = getattr(sys.modules.get("stormlog._process.threads"), "_system_ids", ())
        by_thread = {}
        for thread in launch.threads() - self._tools_threads - set(ours):
            with suppress(OSError):
                by_thread[thread] = time.clock_gettime(~thread << 3 | 6)  # as pthread_getcpuclockid
        return time.process_time(), by_thread

    def step(self):
        if self._start:
            # Tracing runs on the job's own thread, where no other clock would show it.
            was_traced, self._is_traced = self._is_traced, is_traced()
            then_s, self._step_ended_s = self._step_ended_s, time.thread_time()
            self._steps += 1
            if was_traced or self._is_traced:
                self._traced_s.append(self._step_ended_s - then_s)
            if time.monotonic() < self._end_s:
                return
        print(json.dumps(self._result() if self._start else {"pid": os.getpid()}), flush=True)
        if not (line := sys.stdin.readline()):
            self._finish()
            sys.exit()
        self._steps, self._traced_s, self._is_traced = 0, [], is_traced()
        cpu_s, self._step_ended_s = self._cpu_s(), time.thread_time()
        self._start = time.monotonic(), self._step_ended_s, cpu_s
        seconds, *hooks = line.split()
        self._end_s = self._start[0] + float(seconds)
        self._profile = cProfile.Profile(builtins=False) if hooks else None
        if self._profile:
            self._profile.enable()

    def _result(self):
        if self._profile:
            self._profile.disable()
            return {"hooks_s": hooks_s(self._profile) / self._steps}
        started_s, own_s, (process_s, by_thread) = self._start
        wall_s, own_s = time.monotonic() - started_s, time.thread_time() - own_s
        process_now_s, by_thread_now = self._cpu_s()
        jobs_s = sum(now_s - by_thread.get(thread, 0) for thread, now_s in by_thread_now.items())
        traced_s, traced = sum(self._traced_s), len(self._traced_s)
        usual_step_s = (own_s - traced_s) / max(self._steps - traced, 1)
        return {
            "wall_s": wall_s,
            "steps": self._steps,
            "off_cpu_s": wall_s - own_s,
            "inline_s": traced_s - traced * usual_step_s,
            "threads_s": process_now_s - process_s - jobs_s,
        }


if __name__ == "__main__":
    tool, workload, *arguments = sys.argv[1:]
    getattr(workloads, workload)(Turns(tool).step, *arguments)
