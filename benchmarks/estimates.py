"""Hold each estimate against the peak of a real run. Linux only.

    python benchmarks/estimates.py [torch] [tensorflow] [jax] [large]

A framework's cases are in estimates_NAME.py, which has `CASES` (a name and its batch sizes),
`estimate(case, batch_size)` and `measure(case, batch_size)`, and may have `large()`. Each real
run is made in a new process, unless the module sets `SHARES_A_PROCESS`.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

MIB = 2**20
HERE = Path(__file__).parent
FRAMEWORKS = sorted(path.stem.removeprefix("estimates_") for path in HERE.glob("estimates_*.py"))


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_of(run):
    """How far `run` raises this process's resident memory, by the kernel's high-water mark."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run()
    return status("VmHWM") - before


def in_child(framework, function, *calls):
    """The function's result for each tuple of arguments, and the process's CPU time and peak."""
    code = (
        f"import json, time, estimates, estimates_{framework} as cases\n"
        f"results = [cases.{function}(*arguments) for arguments in {calls!r}]\n"
        "print(json.dumps([results, time.process_time(), estimates.status('VmHWM')]))"
    )
    # With a fixed threshold, glibc returns each freed array to the system at once.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    child = subprocess.run(
        [sys.executable, "-c", code],
        cwd=HERE,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode:
        raise RuntimeError(f"{framework} {function}{calls} failed:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def compare(framework, only):
    module = importlib.import_module(f"estimates_{framework}")
    cases = {case: sizes for case, sizes in module.CASES.items() if not only or case in only}
    calls = [(case, size) for case, sizes in cases.items() for size in sizes]
    groups = [calls] if getattr(module, "SHARES_A_PROCESS", False) else [[call] for call in calls]
    estimates = in_child(framework, "estimate", *calls)[0]
    peaks = (peak for group in groups for peak in in_child(framework, "measure", *group)[0])
    print(f"\n| {framework} | Batch | Estimated, MiB | Measured, MiB | Error |")
    print("|---|--:|--:|--:|--:|")
    for (case, size), estimated, peak in zip(calls, estimates, peaks, strict=True):
        figures = f"{estimated / MIB:,.0f} | {peak / MIB:,.0f} | {estimated / peak - 1:+.1%}"
        print(f"| {case} | {size:,} | {figures} |", flush=True)


def time_large(framework):
    if hasattr(importlib.import_module(f"estimates_{framework}"), "large"):
        started = time.monotonic()
        (estimated,), cpu_s, peak_bytes = in_child(framework, "large", ())
        print(
            f"\n{framework}, 7 billion parameters: {estimated / 2**30:.1f} GiB, estimated in"
            f" {time.monotonic() - started:.0f} s ({cpu_s:.0f} s of CPU time)"
            f" and {peak_bytes / MIB:,.0f} MiB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"{', '.join(FRAMEWORKS)} or large. Default: all")
    parser.add_argument("--case", action="append", help="Only this case. Can be repeated.")
    options = parser.parse_args()
    parts = options.parts or [*FRAMEWORKS, "large"]
    if unknown := set(parts) - {*FRAMEWORKS, "large"}:
        parser.error(f"unknown part: {', '.join(unknown)}")
    for framework in FRAMEWORKS:
        if framework in parts:
            compare(framework, options.case)
    for framework in FRAMEWORKS if "large" in parts else ():
        time_large(framework)


if __name__ == "__main__":
    main()
