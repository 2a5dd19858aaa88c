"""Hold each estimate against the peak of a real run. Linux only.

    python benchmarks/estimates.py [torch] [tensorflow] [jax] [large]

A framework's cases are in estimates_NAME.py, which has `CASES` (a name and its batch sizes),
`estimate(case, batch_size)` and `measure(case, batch_size)`, and may have `large()`. Each call
is made in a new process.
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


def in_child(framework, function, *arguments):
    """The function's result, the seconds that its process took, and that process's peak."""
    code = (
        f"import json, estimates, estimates_{framework} as cases\n"
        f"print(json.dumps([cases.{function}(*{arguments!r}), estimates.status('VmHWM')]))"
    )
    # With a fixed threshold, glibc returns each freed array to the system at once.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    started = time.monotonic()
    child = subprocess.run(
        [sys.executable, "-c", code],
        cwd=HERE,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode:
        raise RuntimeError(f"{framework} {function}{arguments} failed:\n{child.stderr}")
    result, peak_bytes = json.loads(child.stdout.splitlines()[-1])
    return result, time.monotonic() - started, peak_bytes


def compare(framework, only):
    print(
        f"\n| {framework} | Batch | Estimated, MiB | Measured, MiB | Error |\n|---|--:|--:|--:|--:|"
    )
    for case, batch_sizes in importlib.import_module(f"estimates_{framework}").CASES.items():
        for batch_size in batch_sizes if not only or case in only else ():
            estimated, measured = (
                in_child(framework, function, case, batch_size)[0] / MIB
                for function in ("estimate", "measure")
            )
            error = estimated / measured - 1
            row = f"| {case} | {batch_size:,} | {estimated:,.0f} | {measured:,.0f} | {error:+.1%} |"
            print(row, flush=True)


def time_large(framework):
    if hasattr(importlib.import_module(f"estimates_{framework}"), "large"):
        estimated, seconds, peak_bytes = in_child(framework, "large")
        print(
            f"\n{framework}, 7 billion parameters: {estimated / 2**30:.1f} GiB,"
            f" estimated in {seconds:.0f} s and {peak_bytes / MIB:,.0f} MiB"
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
