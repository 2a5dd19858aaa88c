"""Run the bundle that scripts/check_gpu builds, of which this is the `__main__.py`.

It needs no network, and installs nothing outside a temporary folder. RESULTS gets a log of each
stage, and `machine.tar.gz` to unpack into tests/gpu/machines.
"""

import argparse
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
LONGEST_S = 465


def install(folder):
    """A Python with this one's frameworks and the bundle's wheels."""
    venv.create(folder, symlinks=True)
    python = str(folder / "bin" / "python")
    # A virtual environment sees nothing of the one that it was made from.
    added = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": folder})
    Path(packages, "frameworks.pth").write_text("".join(added))
    wheels = BUNDLE / "wheels"
    pip = [python, "-m", "pip", "install", "--quiet", "--no-index", "--find-links", wheels]
    pip += ["--no-warn-conflicts", "--root-user-action=ignore"]
    subprocess.run(
        [*pip, "--ignore-installed", "--no-deps", *wheels.glob("stormlog-*")], check=True
    )
    subprocess.run([*pip, "stormlog", "pytest", "pytest-xdist"], check=True)
    return python


def stages(python, machine):
    """Each one's name, the most seconds that it may take, and its command. First what lasts."""
    pytest = [python, "-m", "pytest", "-v", "-ra", "--tb=short", "-p", "no:cacheprovider"]
    workers = str(min(os.cpu_count() or 1, 8))
    yield "answers", 100, [python, "-m", "gpu.answers", machine]
    yield "tests", 120, [*pytest, "-n", workers, "-m", "not whole_gpu", "tests/gpu"]
    if cases := sorted(BUNDLE.glob("cases/*.py")):
        yield "cases", 90, [python, "score_cases.py", "--no-remedies", *cases]
    yield "cost", 80, [python, "benchmarks/gpu_cost.py", "--pairs", "2"]
    yield "whole-gpu-tests", LONGEST_S, [*pytest, "-m", "whole_gpu", "tests/gpu"]


def run(command, folder, log, longest_s):
    """Returns the outcome in a word."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(folder / "tests")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables | {"HF_HUB_OFFLINE": "1"},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "FAILED" if process.wait(longest_s) else "passed"
    except subprocess.TimeoutExpired:
        # So that pytest prints the failures that it has had.
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return "OUT OF TIME"
    finally:
        # Whatever is left would hold the GPU during the next stage.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def name_of_the_machine():
    if "FAKE_NVML" in os.environ:
        return "simulated"
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return re.sub(r"[^\w.]+", "-", subprocess.check_output(query, text=True).strip()).lower()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="as the summary names them")
    options = parser.parse_args()
    if not (shutil.which("nvidia-smi") or "FAKE_NVML" in os.environ):
        parser.error("this machine has no nvidia-smi")
    results, started_s, summary = options.results.resolve(), time.monotonic(), {}
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        python, work = install(Path(temporary, "environment")), Path(temporary, "work")
        shutil.copytree(BUNDLE, work, ignore=shutil.ignore_patterns("wheels"))
        machine = work / "tests/gpu/machines" / name_of_the_machine()
        for name, most_s, command in stages(python, machine):
            if options.only and name not in options.only:
                continue
            if name == "answers":
                shutil.rmtree(machine, ignore_errors=True)
            began_s, log = time.monotonic(), results / f"{name}.log"
            outcome = run(command, work, log, min(most_s, started_s + LONGEST_S - began_s))
            summary[name] = outcome, time.monotonic() - began_s
            print(f"== {name}", *log.read_text().splitlines()[-12:], sep="\n", flush=True)
            if name == "answers" and machine.exists():
                shutil.make_archive(str(results / "machine"), "gztar", machine.parent, machine.name)
    for name, (outcome, took_s) in summary.items():
        print(f"{name}: {outcome} in {took_s:.0f} s")
    print(f"{time.monotonic() - started_s:.0f} s in all. The logs are in {results}.")
    return any(outcome != "passed" for outcome, _ in summary.values())


if __name__ == "__main__":
    sys.exit(main())
