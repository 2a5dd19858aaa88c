"""Whether the value from `stormlog fit` fits, and 15% more does not, for unedited scripts.

    python benchmarks/fit_commands.py [--memory 1.5GiB] [SCRIPT ...]

Both values are checked by a whole run under `stormlog run`. It exits 1 on a miss.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stormlog

STORMLOG = Path(sys.executable).with_name("stormlog")
SCRIPTS = [
    Path(__file__).with_name("training_scripts") / f"{name}.py"
    for name in ("plain", "with_trainer", "with_lightning")
]
MIB = 2**20


def output_of(folder, *arguments):
    done = subprocess.run(
        [STORMLOG, *map(str, arguments)], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def whole_peak(script, folder, batch_size):
    recording = Path(folder, f"recording-{batch_size}")
    output_of(folder, "run", "-o", recording, script, "--batch-size", batch_size)
    return stormlog.analyze(recording).peak_bytes


def measure(script, memory, folder):
    command = sys.executable, script, "--batch-size", "{}"
    started_s = time.monotonic()
    found = json.loads(
        output_of(folder, "fit", "--memory", memory, "--format=json", "--", *command)
    )
    seconds, answer = time.monotonic() - started_s, found["largest"]
    more = math.ceil(answer * 1.15)
    peak, more_peak = (whole_peak(script, folder, value) for value in (answer, more))
    is_right = peak <= found["memory_bytes"] < more_peak
    print(
        f"| {script.name} | {len(found['trials'])} | {seconds:.0f} | {answer}"
        f" | {peak / MIB:,.0f} MiB | {more} | {more_peak / MIB:,.0f} MiB"
        f" | {'yes' if is_right else 'no'} |",
        flush=True,
    )
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scripts", nargs="*", type=Path, default=SCRIPTS)
    parser.add_argument("--memory", default="1.5GiB")
    options = parser.parse_args()
    print("| Script | Trials | Seconds | Answer | Its peak | 15% more | Its peak | Right |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    verdicts = []
    for script in options.scripts:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(measure(script.absolute(), options.memory, folder))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
