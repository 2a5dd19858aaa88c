"""The checks that need a process of their own."""

import pytest
from profilers.classes.apart import CORE_ALONE, checks_in, failures_in, python

MODULES = ("with_numpy", "with_torch", "with_cuda", "with_jax", "with_tensorflow")


@pytest.mark.parametrize(("module", "check"), [(m, c) for m in MODULES for c in checks_in(m)])
def test_apart(module, check):
    failure = failures_in(module)[check]
    assert failure is None, failure


@pytest.mark.parametrize(
    "part", ["the_cpu_profiler", "the_cpu_tracker_and_its_files", "a_device_of_our_own"]
)
def test_a_program_written_for_0_4_passes_with_the_core_alone(part, tmp_path):
    """Its other parts run where their frameworks are loaded."""
    program = f"from profilers.classes.program_for_0_4 import {part}; {part}()"
    python("-c", f"{CORE_ALONE}; {program}", cwd=tmp_path)
