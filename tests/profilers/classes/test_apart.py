"""The checks that need a process of their own."""

import pytest
from profilers.classes.apart import HERE, checks_in, failures_in, python

import stormlog

MODULES = ("with_numpy", "with_torch", "with_jax", "with_tensorflow")


@pytest.mark.parametrize(("module", "check"), [(m, c) for m in MODULES for c in checks_in(m)])
def test_apart(module, check):
    failure = failures_in(module)[check]
    assert failure is None, failure


def test_a_program_written_for_0_4_passes(tmp_path):
    output = python(HERE / "program_for_0_4.py", cwd=tmp_path)
    assert output.endswith(f"6 parts passed on Stormlog {stormlog.__version__}\n")
