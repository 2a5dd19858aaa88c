"""`assert_no_leak`."""

import re
import subprocess
import sys

import pytest
from integrations.pytest_plugin.suites import run_suite
from long_tests import long_case

from stormlog import StormlogError
from stormlog.testing import assert_no_leak
from support import TENSORFLOW_ALONE, write_job

SUITE = """
import collections, ctypes, functools, itertools, logging, warnings
import numpy as np
from stormlog.testing import FakeDevice, assert_no_leak, registered

numbers = itertools.count()

class Trainer:
    def __init__(self):
        self.seen = {}

    def step(self):
        self.seen[len(self.seen)] = [1.5 * n for n in range(50)]

# A small leak comes first, while the assertion itself is still being set up.
def test_library():
    assert_no_leak(lambda: logging.getLogger(str(next(numbers)) + "x" * 600))

def test_views():
    probes = []
    def step():
        hidden = np.ones(10_000)
        probes.append(hidden[:8])
        return hidden
    assert_no_leak(step)

def test_plain_objects():
    assert_no_leak(Trainer().step)

def test_fast():
    kept = []
    # Never written to, so it takes no RAM.
    assert_no_leak(lambda: kept.append(np.empty(200 * 2**20, "u1")))

def test_native():
    assert_no_leak(functools.partial(ctypes.CDLL(None).malloc, 65536))

def test_accelerator():
    with registered(gpu := FakeDevice("cuda:0")):
        assert_no_leak(lambda: gpu.allocate(2**20))

def test_bounded_and_still_filling():
    recent = collections.deque(maxlen=1000)
    cached = functools.lru_cache(1000)(lambda n: np.ones(1000))
    assert_no_leak(lambda: recent.append(cached(next(numbers)) + 1))

def test_trimmed_by_hand():
    recent = []
    def step():
        recent.append(np.ones(10_000))
        del recent[:-190]
    assert_no_leak(step)

def test_late_set_up():
    calls, state = itertools.count(), []
    assert_no_leak(lambda: next(calls) == 60 and state.append(np.empty(2**31, "u1")))

def test_flushed_buffer():
    buffer = []
    assert_no_leak(lambda: buffer.append(np.ones(10_000)) if len(buffer) < 70 else buffer.clear())

def test_cycles():
    def step():
        cycle = [np.ones(10_000)]
        cycle.append(cycle)
    assert_no_leak(step)

def test_what_pytest_captures_and_a_kept_float():
    losses = []
    def step():
        logging.warning("%d" + "x" * 8000, next(numbers))
        warnings.warn("x" * 8000 + str(next(numbers)))
        losses.append(next(numbers) / 3)
    assert_no_leak(step)

def test_captured_output(capsys):
    assert_no_leak(lambda: print("x" * 20_000), calls=80)

def test_tolerated():
    kept = []
    assert_no_leak(lambda: kept.append(np.ones(1000)), tolerance="20KiB")
"""
FRAMEWORK = """
{first}; import {module} as framework
from stormlog.testing import assert_no_leak

kept = {start}
def healthy():
    return {array}
def leaky():
    global kept
    kept += {addition}

assert_no_leak(healthy, calls=40)
assert_no_leak(leaky, calls=40)
"""


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("leaks"), SUITE, "-W", "always").messages


@pytest.mark.parametrize(
    ("test", "holder", "line"),
    [
        ("test_views", "probes in test_views()", "probes.append(hidden[:8])"),
        ("test_plain_objects", "function.__self__.seen in assert_no_leak()", "self.seen[len("),
        ("test_library", "logging.Logger.manager.loggerDict", "assert_no_leak(lambda: logging"),
        ("test_fast", "kept in test_fast()", "assert_no_leak(lambda: kept.append("),
    ],
)
def test_a_leak_names_its_holder_and_line(messages, test, holder, line):
    assert f"held by   {holder}\n" in messages[test]
    assert re.search(rf"grows at  test_suite.py:\d+   {re.escape(line)}", messages[test])


def test_it_gives_the_rate_and_the_cause(messages):
    assert re.search(r"78\.\d KiB a call on host", messages["test_views"])
    assert "they are views" in messages["test_views"]


def test_a_fast_leak_is_stopped_early(messages):
    assert int(re.search(r"after (\d+) calls", messages["test_fast"])[1]) < 20


def test_a_leak_that_no_variable_holds_still_fails(messages):
    assert re.search(r"6[34]\.\d KiB a call on host\nwhy .* native code", messages["test_native"])
    assert "1.0 MiB a call on cuda:0" in messages["test_accelerator"]


@pytest.mark.parametrize(
    "test",
    [
        "test_bounded_and_still_filling",
        "test_trimmed_by_hand",
        "test_late_set_up",
        "test_flushed_buffer",
        "test_cycles",
        "test_what_pytest_captures_and_a_kept_float",
        "test_captured_output",
        "test_tolerated",
    ],
)
def test_what_is_no_leak_passes(messages, test):
    assert messages[test] is None


@pytest.mark.parametrize(
    ("module", "array", "start", "addition", "why"),
    [
        (
            "torch",
            "framework.ones(9999, requires_grad=True).exp()",
            "0",
            "healthy().sum()",
            "graph",
        ),
        ("jax.numpy", "framework.ones(9999) * 2", "[]", "[healthy()]", "ArrayImpl"),
        long_case("tensorflow", "framework.ones(9999) * 2", "[]", "[healthy()]", "EagerTensor"),
    ],
)
def test_it_knows_each_frameworks_arrays(tmp_path, module, array, start, addition, why):
    first = TENSORFLOW_ALONE if module == "tensorflow" else "pass"
    source = FRAMEWORK.format(
        first=first, module=module, array=array, start=start, addition=addition
    )
    job = subprocess.run(
        [sys.executable, write_job(tmp_path, source)], capture_output=True, text=True, timeout=600
    )
    _, _, message = job.stderr.partition("AssertionError: leaky leaks")
    assert "held by   kept\ngrows at  job.py:9 " in message, job.stderr
    assert why in message


async def unawaited():
    pass


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (None, {}, "the function itself"),
        (list, {"calls": 3}, "calls must be a whole number from 10 up"),
        (list, {"warm_up": -1}, "warm_up must be"),
        (list, {"tolerance": "some"}, "not a size"),
        (unawaited, {}, "returned a coroutine that nothing runs"),
    ],
)
def test_what_would_check_nothing_is_refused(function, options, words):
    with pytest.raises(StormlogError, match=words):
        assert_no_leak(function, **options)
