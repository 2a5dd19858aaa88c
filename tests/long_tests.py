"""Mark the runs of the whole product that repeat what cheaper tests cover."""

import pytest

from support import LONG

_LONG = pytest.mark.skipif(not LONG, reason="it repeats cheaper tests: set STORMLOG_LONG_TESTS=1")


def long_case(*values):
    return pytest.param(*values, marks=_LONG)
