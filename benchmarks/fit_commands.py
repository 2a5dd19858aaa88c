"""Whether the value from `stormlog fit` fits, and 15% more does not, for unedited scripts.

    python benchmarks/fit_commands.py [--memory 1.5GiB] [SCRIPT ...]

Both values are checked by a whole run under `stormlog run`. That samples a job's total rarely,
and can miss the loader's workers at the peak, so the verdict goes by a total that is sampled here.
It needs Linux, and exits 1 on a miss.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import stormlog

STORMLOG = Path(sys.executable).with_name("stormlog")
SCRIPTS = [
    Path(__file__).with_name("training_scripts") / f"{name}.py"
    for name in ("plain", "with_trainer", "with_lightning")
]
MIB = 2**20


def fit(script, memory, folder):
    options = "--memory", memory, "--format", "json"
    command = [STORMLOG, "fit", *options, "--", sys.executable, script, "--batch-size", "{}"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def whole_peaks(script, folder, batch_size):
    """The peak that `stormlog run` reports, and the higher of that and our own sampled total."""
    recording = Path(folder, f"recording-{batch_size}")
    command = [STORMLOG, "run", "-o", recording, script, "--batch-size", str(batch_size)]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    total = 0
    with psutil.Popen(command, cwd=folder, **quiet) as watcher:
        while watcher.poll() is None:
            with suppress(psutil.Error):
                job = [p for p in watcher.children(recursive=True) if p.cmdline()[1:2] == [script]]
                total = max(total, sum(process.memory_full_info().pss for process in job))
            time.sleep(0.2)
    report = stormlog.analyze(recording)
    assert report.status == "completed", f"{script} fails with a batch of {batch_size}"
    return report.peak_bytes, max(report.peak_bytes, total)


def measure(script, memory, folder):
    started_s = time.monotonic()
    found = fit(script, memory, folder)
    seconds, answer = time.monotonic() - started_s, found["largest"]
    more = math.ceil(answer * 1.15)
    peaks, more_peaks = (whole_peaks(script, folder, value) for value in (answer, more))
    is_right = peaks[1] <= found["memory_bytes"] < more_peaks[1]
    shown, more_shown = (f"{a / MIB:,.0f}, {b / MIB:,.0f}" for a, b in (peaks, more_peaks))
    row = Path(script).name, len(found["trials"]), round(seconds), answer, shown, more, more_shown
    print("|", " | ".join(map(str, row)), "|", "yes" if is_right else "no", "|", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scripts", nargs="*", type=Path, default=SCRIPTS)
    parser.add_argument("--memory", default="1.5GiB")
    options = parser.parse_args()
    peaks = "MiB by run, in total"
    print(f"| Script | Trials | Seconds | Answer | {peaks} | 15% more | {peaks} | Right |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    verdicts = []
    for script in options.scripts:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(measure(str(script.absolute()), options.memory, folder))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
