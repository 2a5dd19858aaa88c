"""Run a module's `check_` functions in one process of their own, and report each as a test.

Frameworks, stand-ins for hardware and high-water marks must all stay out of pytest's process.
"""

import functools
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import simulated_gpu

from support import KERAS_EXTRAS, MIB, wait_until, without

HERE = Path(__file__).parent
ENVIRONMENT = {
    "PYTHONPATH": str(HERE.parents[1]),
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
    # oneDNN keeps large freed tensors, so that the next one would not raise the RSS.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "MPLBACKEND": "Agg",
}
# A program that starts with this finds no framework, and none of their plugins.
_ABSENT = [f"{ours}{name}" for name in ("torch", "jax", "tensorflow") for ours in ("", "stormlog.")]
CORE_ALONE = f"import sys; sys.modules.update(dict.fromkeys({_ABSENT}))"


def python(*arguments, cwd, env=ENVIRONMENT):
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def checks_in(module):
    return re.findall(r"^def check_(\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)


@functools.cache
def failures_in(module):
    with tempfile.TemporaryDirectory() as folder:
        env = simulated_gpu.environment(folder, gpus=2) if module == "with_cuda" else ENVIRONMENT
        if module == "with_tensorflow":
            env = env | without(*KERAS_EXTRAS)
        python("-m", "profilers.classes.apart", module, cwd=folder, env=env)
        return json.loads(Path(folder, "failures.json").read_text())


def the_brief_array_is_in_every_peak(profiler, make, rise_mb):
    """`make()` gives 400 MiB, and `rise_mb(name)` is a region's peak less its start.

    Only the first region sets a new high-water mark. The others are sampled, on a busy machine.
    """

    def make_until_sampled():
        (region,) = profiler._meter.phases._open
        before, _ = region.peaks["host"]
        kept = make()
        wait_until(lambda: region.peaks["host"][0] - before > 300 * MIB)
        del kept

    def in_a_thread():
        with profiler.profile_context("thread"):
            make_until_sampled()

    with profiler.profile_context("outer"):
        with profiler.profile_context("inner"):
            make()
        with profiler.profile_context("quiet"):
            pass
    with suppress(KeyError), profiler.profile_context("raises"):
        make_until_sampled()
        raise KeyError
    (thread := threading.Thread(target=in_a_thread)).start()
    thread.join()
    assert rise_mb("outer") == pytest.approx(rise_mb("inner"), abs=5)
    assert 390 < rise_mb("inner") < 480
    assert rise_mb("quiet") < 20
    assert [name for name in ("raises", "thread") if not 280 < rise_mb(name) < 480] == []


if __name__ == "__main__":
    module, failures = importlib.import_module(f"profilers.classes.{sys.argv[1]}"), {}
    for name in checks_in(sys.argv[1]):
        try:
            getattr(module, f"check_{name}")()
            failures[name] = None
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 - it is reported as a failed test
            failures[name] = traceback.format_exc()
    Path("failures.json").write_text(json.dumps(failures))
