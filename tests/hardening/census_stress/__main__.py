"""Run seeded jobs bare and beside back-to-back censuses, and compare what they print and exit with.

    python -m hardening.census_stress RUNS [--torch]

Each run is a fork of this process, so that PyTorch is imported only once.
"""

import argparse
import faulthandler
import importlib
import os
import random
import signal
import sys
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path

from censuses import with_no_copy
from hardening.census_stress import job

import stormlog
from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census.census import Surveyor
from stormlog._census.rises import Rise
from stormlog._census.search import Searcher
from stormlog._plugins.discovery import discover
from stormlog._process.threads import Flag, spawn

STEPS = 80
HUNG_AFTER_S = 300


def search(rng):
    """As the recorder does, to the end: with traces for a slow rise, or widely for a fast one."""
    surveyor = Surveyor(inspectors=list(inspectors_of(discover())), failed=print)
    rests = Flag()
    for has_copy, rate in rng.sample([(True, 1e5), (True, 1e12), (False, 1e5)], 3):
        with nullcontext() if has_copy else with_no_copy():
            searcher = Searcher(surveyor, rests.wait, lambda event: None)
            for _ in range(3 if rate < 1e12 else 5):
                searcher.advance({"host": Rise(bytes_per_s=rate)}, interval_s=0.03)
                if searcher.is_wide:
                    break


def bare(seed):
    print(job.run(seed, STEPS))


def watched(seed):
    """The job goes round until the search is over, and every round must print the same."""
    with stormlog.record("recording", interval_s=0.01, disable="escalation"):
        ended = spawn(lambda: search(random.Random(seed)), traceback.print_exception)
        outputs = {job.run(seed, STEPS)}
        while not ended.is_set:
            outputs.add(job.run(seed, STEPS))
    print(*outputs, sep="\n")


def outcome(run, seed):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        if not (pid := os.fork()):
            code = 1
            try:
                os.chdir(folder)
                descriptor = os.open(output, os.O_WRONLY | os.O_CREAT)
                os.dup2(descriptor, 1)
                os.dup2(descriptor, 2)
                faulthandler.enable()
                signal.alarm(HUNG_AFTER_S)
                run(seed)
                code = 0
            except BaseException:  # noqa: BLE001 - it is an outcome
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(code)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int)
    parser.add_argument("--torch", action="store_true")
    options = parser.parse_args()
    if options.torch:
        importlib.import_module("torch")
    clean = 0
    for seed in range(options.runs):
        expected, got = outcome(bare, seed), outcome(watched, seed)
        if got == expected and expected[0] == 0:
            clean += 1
        else:
            new = [line for line in got[1].splitlines() if line not in expected[1].splitlines()]
            shown = "\n".join(new[:30]) or expected[1][-2000:]
            print(f"Seed {seed} exits with {got[0]}, and bare with {expected[0]}:\n{shown}")
        sys.stdout.flush()
    print(f"{clean} of {options.runs} runs were clean.")
    return int(clean < options.runs)


if __name__ == "__main__":
    sys.exit(main())
