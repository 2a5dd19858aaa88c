"""The steps that the three scenarios share: track a leaking job, analyse it, write a bundle."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# On a busy machine, Stormlog needs more than the least to find what holds the leak.
LEAST_STEPS, MOST_STEPS = 80, 250
# Of float32, so that each step keeps 4 MiB.
ELEMENTS = 2**20


def main(command, module, name, make_step):
    """`make_step()` imports the framework, and returns a function that gives one step's array."""
    parser = argparse.ArgumentParser(description=f"Find a leak with {command}, from end to end.")
    parser.add_argument("--output-dir", type=Path, help="by default, a new temporary folder")
    parser.add_argument("--job", action="store_true", help="be the leaking job")
    options = parser.parse_args()
    if options.job:
        train(make_step())
        return

    folder = (options.output_dir or Path(tempfile.mkdtemp(prefix=f"{command}-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)

    # The commands run in that folder, and the job must still find this package.
    paths = [str(Path(__file__).absolute().parents[2]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def run(*arguments):
        print(f"\n$ {command}", *arguments, flush=True)
        if code := subprocess.call([sys.executable, "-m", module, *arguments], cwd=folder):
            sys.exit(f"FAIL: {command} {arguments[0]} exited with code {code}")

    job = ["--interval", "0.1", "--output", "track.json", "--", sys.executable, "-m", name, "--job"]
    if command == "gpumemprof":
        run("track", "--format", "json", *job)
        run("analyze", "track.json", "--format", "txt", "--output", "report.txt")
    else:
        run("track", *job)
        run(
            "analyze",
            "--input",
            "track.json",
            "--detect-leaks",
            "--optimize",
            "--report",
            "report.txt",
        )
    run("diagnose", "--duration", "0", "--output", "diagnose")

    if "Leak of" not in (folder / "report.txt").read_text():
        sys.exit(f"FAIL: the report in {folder} misses the leak")
    print(f"\nPASS: the leak was found. The files are in {folder}")


def train(step):
    outputs = []
    for number in range(MOST_STEPS):
        outputs.append(step(number))
        time.sleep(0.05)
        if number >= LEAST_STEPS and has_found_the_holder():
            break


def has_found_the_holder():
    files = Path("stormlog-runs").glob("*/*/events*")
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    return any(b'"kind":"search"' in line and b'"outputs' in line for line in lines)
