"""What whole commands cost, from their start to their end."""

import multiprocessing
import time
from functools import partial

import analysis
import psutil

from side_by_side.table import Row
from side_by_side.tools import NotMeasured, derived, in_turns, output_of

MIB = 2**20
_IMPORT = "import time; t = time.monotonic(); import stormlog; print(time.monotonic() - t)"
_TOOLS = ["bare", "ours", "0.4.3", "memray", "torch", "control"]


def _added(results):
    if not isinstance(bare := results.pop("bare"), list):
        raise bare
    return derived(results, lambda values: [a - b for a, b in zip(values, bare, strict=True)])


def start(bench):
    def wall_s(tool):
        guest = bench.start(tool, "0.5", script="short.py")
        guest.end()
        took_s = time.monotonic() - guest.started_s
        guest.recorded()
        return took_s

    # PyTorch's profiler is left out, since a job that uses it has imported PyTorch anyway.
    tools = [tool for tool in _TOOLS if tool != "torch"]
    added = _added(in_turns(tools, 3 if bench.quick else 7, wall_s))
    yield Row("Added to a short job's start and end", added, " s", 0.4)

    def import_ms(tool):
        return 1000 * float(output_of(bench.program(tool), "-c", _IMPORT))

    yield Row("`import stormlog`", in_turns(["ours", "0.4.3"], 3, import_ms), " ms")


def memory(bench):
    watchers, families = [], []

    def job_mib(tool, modules):
        guest = bench.start(tool, "2", *modules, script="short.py")
        job = psutil.Process(guest.receive())
        rss = job.memory_info().rss
        if guest.is_watched:
            watcher, *helpers = guest.own_processes(job.pid)
            watchers.append(watcher.memory_info().rss / MIB)
            families.append(watchers[-1] + sum(h.memory_full_info().uss for h in helpers) / MIB)
        guest.end()
        guest.recorded()
        return rss / MIB

    for modules, title in (([], "with no framework"), (["torch"], "with PyTorch")):
        tools = [tool for tool in _TOOLS[:-1] if tool != "torch" or modules]
        added = _added(in_turns(tools, 1, partial(job_mib, modules=modules)))
        yield Row(f"Memory added to a job {title}", added, " MiB", 15)
    missing = NotMeasured("the job failed")
    yield Row("Memory of the watcher", {"ours": watchers or missing}, " MiB", 40)
    yield Row(
        "Memory of the watcher and its helpers, at first", {"ours": families or missing}, " MiB"
    )


def help_texts(bench):
    def wall_s(tool, command):
        started_s = time.monotonic()
        if "analyze" not in output_of(bench.program(tool, command), "--help"):
            raise NotMeasured("it printed no help")
        return time.monotonic() - started_s

    for command in ("gpumemprof", "tfmemprof", "jaxmemprof"):
        rounds = 1 if bench.quick else 3
        figures = in_turns(["ours", "0.4.3"], rounds, partial(wall_s, command=command))
        yield Row(f"`{command} --help`", figures, " s", most_of_old=0.1)


def analyze(bench):
    most_s, most_mib = analysis.MOST_S, analysis.MOST_MIB
    for millions in (1,) if bench.quick else (1, 10):
        folder = bench.scratch / f"analysis-{millions}"
        # A child's peak memory starts at its parent's, so this process must stay small.
        writer = multiprocessing.Process(
            target=analysis.write, args=(folder, millions * 10**6, True)
        )
        writer.start()
        writer.join()
        runs = [
            analysis.analyze(folder, True) for _ in range(analysis.REPEATS if millions == 1 else 1)
        ]
        cpu_s, peaks_mib = map(list, zip(*runs, strict=True))
        title = f"`analyze`, {millions} million samples"
        yield Row(f"{title}: CPU", {"ours": cpu_s}, " s", most_s * millions)
        yield Row(f"{title}: memory", {"ours": peaks_mib}, " MiB", most_mib * millions)
