"""What a tool costs a job that is under way."""

import functools
import statistics
import time
from contextlib import suppress

from side_by_side.table import Row, quartiles
from side_by_side.tools import NotMeasured, attempt, derived, in_turns

JOBS = {
    "small_operations": "Python-bound loop",
    "distilgpt2": "distilgpt2",
    "jax_loop": "JAX loop",
    "keras_fit": "Keras `fit`",
}
FRAMEWORKS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
# Our recorder samples at its full rate for ten seconds after a start, or a rise in memory.
SETTLING_S = 13.0
_LEAD_IN_S, _TURN_S = 0.3, 1.2


class Job:
    """It works only when it is told to, so that several can take turns on a machine."""

    def __init__(self, bench, tool, *workload):
        self.guest = bench.start(tool, *workload)

    @functools.cached_property
    def _pid(self):
        return self.guest.receive()["pid"]

    def _processes_s(self):
        # As clock_getcpuclockid. /proc counts only in hundredths of a second.
        spent_s = {}
        for process in self.guest.own_processes(self._pid):
            with suppress(OSError):
                spent_s[process.pid] = time.clock_gettime(~process.pid << 3 | 2)
        return spent_s

    def begin(self, seconds):
        self._before = self._processes_s()
        self.guest.send(seconds)

    def result(self):
        turn, now = self.guest.receive(), self._processes_s()
        processes_s = sum(spent_s - self._before.get(pid, 0) for pid, spent_s in now.items())
        return turn | {"processes_s": processes_s}

    def finish(self):
        self.guest.end()
        return self.guest.recorded()


def _together(jobs, seconds, turns=1):
    """Each job's turns, all at the same time."""
    results = {name: [] for name in jobs}
    for _ in range(turns):
        for job in jobs.values():
            attempt(job.begin, seconds)
        for name, job in jobs.items():
            if isinstance(results[name], list):
                turn = attempt(job.result)
                results[name] = [*results[name], turn] if isinstance(turn, dict) else turn
    return results


def _checked(jobs, results):
    """The results of the tools that recorded, and what each recorded."""
    recorded = {
        name: attempt(job.finish) if isinstance(results[name], list) else results[name]
        for name, job in jobs.items()
    }
    failed = {name: why for name, why in recorded.items() if isinstance(why, NotMeasured)}
    return results | failed, recorded


def _percent(turn, *clocks):
    return 100 * sum(turn[clock] for clock in clocks) / turn["wall_s"]


def _slow_down(title, results, most, *, has_one_thread, is_steady=True):
    """Two rows: what the wall clock shows, and the time that was seen to go to the tool."""
    if not isinstance(bare := results.pop("bare"), list):
        raise bare

    def slower(turns):
        return [
            100 * (turn["wall_s"] / turn["steps"] / (other["wall_s"] / other["steps"]) - 1)
            for turn, other in zip(turns, bare, strict=True)
        ]

    def taken(turns):
        used = [_percent(turn, "threads_s", "processes_s", "inline_s") for turn in turns]
        if not has_one_thread:
            return used
        usual = statistics.mean(_percent(turn, "off_cpu_s") for turn in bare)
        lost = [_percent(turn, "off_cpu_s", "inline_s") - usual for turn in turns]
        return max(lost, used, key=statistics.mean)

    wall = derived(results, slower)
    # One process can be faster than its twin for all of its life, so that counts as noise too.
    spreads = [quartiles(wall[t]) for t in ("ours", "control") if isinstance(wall.get(t), list)]
    bias = abs(statistics.median(wall["control"])) if isinstance(wall.get("control"), list) else 0
    noise = bias + max((high - low for low, _, high in spreads), default=0)
    # With no twin, that noise is unknown, so the wall clock can give no verdict.
    target = most if "control" in wall else None
    yield Row(f"{title}: time for a step", wall, "%", target, uses_mean=not is_steady, noise=noise)
    # The others do their work inside the job's own calls, which this does not see.
    samplers = {tool: turns for tool, turns in results.items() if tool not in ("memray", "torch")}
    yield Row(f"{title}: time taken from it", derived(samplers, taken), "%", most, uses_mean=True)


def healthy(bench):
    for workload in bench.jobs:
        yield from _healthy(bench, workload)
        bench.end_guests()


def _healthy(bench, workload):
    tools = ["bare", "ours", "0.4.3", "memray", "control"]
    tools += ["torch"] if workload in ("small_operations", "distilgpt2") else []
    jobs = {tool: Job(bench, tool, workload) for tool in tools}

    def take_turn(tool):
        # The first steps after a rest find the caches cold.
        for seconds in (_LEAD_IN_S, _TURN_S):
            jobs[tool].begin(seconds)
            turn = jobs[tool].result()
        return turn

    _together(jobs, 0)
    settled_s = time.monotonic() + SETTLING_S
    in_turns(tools, 1, take_turn)
    time.sleep(max(settled_s - time.monotonic(), 0))
    results = in_turns(tools, 2 if bench.quick else 5, take_turn)
    if isinstance(results["ours"], list):
        # Our hooks run on the job's own thread, where no clock tells them from its work.
        step_s = jobs["ours"].guest.ask(f"{_TURN_S} hooks")["hooks_s"]
        for turn in results["ours"]:
            turn["inline_s"] += step_s * turn["steps"]
    results, _ = _checked(jobs, results)
    title, has_one_thread = f"Healthy job, {JOBS[workload]}", workload == "small_operations"
    yield from _slow_down(title, results, 0.5, has_one_thread=has_one_thread)


def leaking(bench):
    for workload, title in (("leaking", "Leaking job"), ("leaking_natively", "Native leak")):
        yield from _leaking(bench, workload, title)
        bench.end_guests()


def _leaking(bench, workload, title):
    """The budget for looking into a leak goes by the clock, so this job cannot take turns."""
    jobs = {tool: Job(bench, tool, workload) for tool in ("bare", "ours")}
    _together(jobs, 0)
    turns = 3 if bench.quick else 30
    results, recorded = _checked(jobs, _together(jobs, 10, turns))
    if isinstance(results["ours"], list) and not any(recorded["ours"]["leak_lines"]):
        results["ours"] = NotMeasured("it did not find the leak's line")
    # A short run cannot spread the first search over five minutes.
    most = None if bench.quick else 2
    title = f"{title}, over {10 * turns} s"
    yield from _slow_down(title, results, most, has_one_thread=True, is_steady=False)


@functools.cache
def _restless(bench):
    """These jobs are mostly asleep, so they run at the same time."""
    jobs = {name: Job(bench, "ours", "restless", name) for name in FRAMEWORKS}
    jobs |= {tool: Job(bench, tool, "restless", "numpy") for tool in ("0.4.3", "memray")}
    jobs["sink"] = Job(bench, "0.4.3 with a sink", "restless", "numpy")
    _together(jobs, 0)
    _together(jobs, SETTLING_S)
    return jobs, *_checked(jobs, _together(jobs, 5, 2 if bench.quick else 6))


def cpu(bench):
    shares = derived(
        _restless(bench)[1], lambda turns: [_percent(t, "threads_s", "processes_s") for t in turns]
    )
    for name, title in FRAMEWORKS.items():
        peers = {tool: shares[tool] for tool in ("0.4.3", "memray") if name == "numpy"}
        figures = {"ours": shares[name], **peers}
        yield Row(f"CPU at the default rate, {title}", figures, "%", 0.3, uses_mean=True)
    watcher = {"ours": _restless(bench)[1]["torch"]}
    figures = derived(watcher, lambda turns: [_percent(turn, "processes_s") for turn in turns])
    yield Row("CPU at the default rate, the watcher's part", figures, "%", uses_mean=True)


def disk(bench):
    jobs, _, recorded = _restless(bench)

    def bytes_per_sample(name):
        if isinstance(recorded[name], NotMeasured):
            raise recorded[name]
        files = [path for path in jobs[name].guest.output.rglob("*") if path.is_file()]
        samples = recorded[name].get("samples") or sum(
            '"sample"' in line
            for path in files
            if path.suffix == ".jsonl"
            for line in path.read_text().splitlines()
        )
        if not samples:
            raise NotMeasured("it wrote no samples")
        return [sum(path.stat().st_size for path in files) / samples]

    figures = {"ours": "torch", "0.4.3": "sink"}
    figures = {tool: attempt(bytes_per_sample, name) for tool, name in figures.items()}
    yield Row("Disk for one sample", figures, " B", most_of_old=0.05)
