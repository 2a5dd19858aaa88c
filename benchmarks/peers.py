"""Measure Stormlog against its targets, beside Stormlog 0.4.3, memray and PyTorch's profiler.

It prints a Markdown table, and exits 1 if a target is missed. See docs/reference/benchmarks.md.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from side_by_side import commands, in_process, running
from side_by_side.table import HEADER, Row
from side_by_side.tools import Bench, NotMeasured

MEASURES = {
    "healthy": running.healthy,
    "leaking": running.leaking,
    "cpu": running.cpu,
    "sampling": in_process.sampling,
    "regions": in_process.regions,
    "step": in_process.step,
    "start": commands.start,
    "memory": commands.memory,
    "help": commands.help_texts,
    "disk": running.disk,
    "analyze": commands.analyze,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--quick", action="store_true", help="a rough look, with few repeats")
    parser.add_argument("--jobs", nargs="+", choices=running.JOBS, default=list(running.JOBS))
    parser.add_argument(
        "--environment",
        type=Path,
        default=Path(tempfile.gettempdir(), f"stormlog-peers-{os.getuid()}"),
        help="where the peers are installed (default: %(default)s)",
    )
    args = parser.parse_args()
    if Path(__file__).resolve().parents[1] in args.environment.resolve().parents:
        parser.error("the peers' environment must be outside the checkout")

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.environment.resolve(), Path(scratch), args.quick, args.jobs)
        print(
            f"{bench.versions()}, Python {platform.python_version()}, {platform.system()}"
            f" {platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n"
        )
        print(HEADER, flush=True)
        met, took = [], []
        for name in args.only:
            started_s = time.monotonic()
            for row in _rows(name, bench):
                print(row, flush=True)
                met.append(row.is_met)
            took.append(f"{name} {time.monotonic() - started_s:.0f} s")
    print("\nIt took:", ", ".join(took), file=sys.stderr)
    sys.exit(False in met)


def _rows(name, bench):
    try:
        yield from MEASURES[name](bench)
    except NotMeasured as error:
        yield Row(name, {"ours": error}, "")
    finally:
        bench.end_guests()


if __name__ == "__main__":
    main()
