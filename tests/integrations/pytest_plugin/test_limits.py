"""`memory_limit`, the table of the hungriest tests, and suites that use neither."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from integrations.pytest_plugin.suites import run_suite

from support import STORMLOG, analysis, wait_until

SUITE = """
import os, resource, sys, time, unittest
import psutil, pytest
from stormlog.testing import FakeDevice, registered

MIB = 2**20
limit = pytest.mark.memory_limit
pytestmark = limit("40MiB")

def hold(mib):
    data = b"x" * (mib * MIB)
    time.sleep(0.3)

def spike(mib):
    # More than once, since a loaded machine may keep the sampler waiting.
    for _ in range(4):
        bytearray(mib * MIB)

def samplers():
    name = f"outside_sampler_main.py {os.getpid()}"
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if " ".join(p.info["cmdline"] or ()).endswith(name)]

@pytest.fixture
def large():
    return b"x" * (60 * MIB)

@pytest.fixture(name="gpu")
def registered_gpu():
    with registered(gpu := FakeDevice("cuda:0")):
        gpu.allocate(1000 * MIB)
        yield gpu

def test_spike():
    b"x" * (200 * MIB)

def test_below_an_earlier_high():
    hold(80)

def test_that_keeps_the_gil():
    assert sys.getprofile() is None
    data = b"x" * (80 * MIB)

def test_spike_under_the_gil():
    spike(80)

def test_has_no_child_and_kills_the_sampler():
    assert not psutil.Process().children()
    (sampler,) = samplers()
    sampler.kill()
    while samplers():
        time.sleep(0.01)

def test_spike_with_a_new_sampler():
    spike(80)
    (sampler,) = samplers()
    with open("sampler.pid", "w") as file:
        file.write(str(sampler.pid))

@limit(size=100 * MIB)
def test_own_mark():
    hold(80)

def test_fixture(large):
    pass

def test_counters_are_not_reset():
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > 200 * 1024

@limit("1GiB")
def test_frees_but_pins_the_heap():
    global pin
    blocks = [b"x" * 50_000 for _ in range(2000)]
    pin = blocks[::100]

def test_reuses_the_heap():
    blocks = [b"x" * 50_000 for _ in range(1800)]
    time.sleep(0.3)

@pytest.fixture
def fill_arrow():
    import pyarrow
    def fill():
        column = pyarrow.repeat(1.5, 10 * MIB)
        time.sleep(0.3)
    fill()
    return fill

def test_reuses_arrows_pool(fill_arrow):
    fill_arrow()

def test_fails_by_itself():
    data = b"x" * (90 * MIB)
    raise ValueError("its own error")

def test_after_a_failure():
    import gc
    gc.collect()
    hold(80)

def test_gpu_spike(gpu):
    gpu.allocate(300 * MIB)
    gpu.free(300 * MIB)

@pytest.fixture
def used_gpu(gpu):
    gpu.allocate(300 * MIB)
    gpu.free(300 * MIB)

def test_gpu_below_a_far_high(used_gpu):
    pass

@limit("400MiB")
def test_gpu_below_a_near_high(used_gpu):
    pass

def test_gpu_and_not_host(gpu):
    gpu.allocate(MIB)
    hold(80)

@limit("50MiB", device="host")
def test_gpu_and_host(gpu):
    gpu.allocate(MIB)
    hold(80)

def test_idle_gpu(gpu):
    hold(80)

@limit("1GiB", device="cuda:7")
def test_absent_device():
    pass

@pytest.mark.parametrize("_", [
    pytest.param(0, id="word", marks=limit("lots")),
    pytest.param(0, id="bare", marks=limit),
    pytest.param(0, id="keyword", marks=limit("1GiB", devise="host")),
])
def test_bad(_):
    pass

class Old(unittest.TestCase):
    def test_unittest(self):
        hold(80)
"""
SMALL = """
import time
import pytest

@pytest.mark.parametrize("mib", [0, 30, 90])
def test_unmarked(mib):
    data = b"x" * (mib * 2**20)
    time.sleep(0.3)

@pytest.mark.memory_limit("10 MB")
def test_marked():
    data = b"x" * (60 * 2**20)
    time.sleep(0.3)
"""
UNUSED = """
import os, subprocess, sys

def test_untouched(pytestconfig):
    bare = subprocess.getoutput(f"{sys.executable} -c 'import stormlog, sys; print(*sys.modules)'")
    ours = {name for name in sys.modules if name.partition(".")[0] == "stormlog"}
    packages = {"stormlog._integrations", "stormlog._integrations.pytest"}
    assert ours - set(bare.split()) - packages == {"stormlog._integrations.pytest.plugin"}
    assert len(os.listdir("/proc/self/task")) == 1
    manager = pytestconfig.pluginmanager
    plugins = [plugin for name, plugin in manager.list_name_plugin() if "stormlog" in name]
    hooks = {hook.name for plugin in plugins for hook in manager.get_hookcallers(plugin)}
    assert hooks == {"pytest_addoption", "pytest_configure", "pytest_collection_finish"}
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("limits"), SUITE, "--stormlog-hungriest=0")


def table(suite):
    rows = re.findall(r"([\d.]+) MiB  (\S+) +(\w+) +test_suite.py::(\S+)", suite.process.stdout)
    return {name: (float(mib), device, how) for mib, device, how, name in rows}


@pytest.mark.parametrize(
    ("test", "device", "mib"),
    [
        ("test_spike", "host", 200),
        ("test_below_an_earlier_high", "host", 80),
        ("test_that_keeps_the_gil", "host", 80),
        ("test_spike_under_the_gil", "host", 80),
        ("test_spike_with_a_new_sampler", "host", 80),
        ("test_reuses_the_heap", "host", 86),
        ("test_reuses_arrows_pool", "host", 80),
        ("test_after_a_failure", "host", 80),
        ("test_gpu_spike", "cuda:0", 300),
        ("test_gpu_and_host", "host", 80),
        ("test_idle_gpu", "host", 80),
        ("test_unittest", "host", 80),
    ],
)
def test_a_test_past_its_limit_fails(suite, test, device, mib):
    said = re.search(rf"on {device} peaked (?:at least )?([\d.]+) MiB", suite.messages[test] or "")
    assert said, suite.messages[test]
    assert float(said[1]) == pytest.approx(mib, abs=6)


@pytest.mark.parametrize(
    "test",
    ["test_own_mark", "test_fixture", "test_gpu_and_not_host", "test_counters_are_not_reset"],
)
def test_a_test_within_its_limit_passes(suite, test):
    assert suite.messages[test] is None


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("test_fails_by_itself", "its own error"),
        ("test_absent_device", "cuda:7 was not measured"),
        ("test_bad[word]", "'lots' is not a size"),
        ("test_bad[bare]", 'memory_limit("2GiB")'),
        ("test_bad[keyword]", 'device="host"'),
    ],
)
def test_another_failure_names_its_cause(suite, test, words):
    assert words in suite.messages[test]


def test_the_table_says_which_peaks_are_exact(suite):
    rows = table(suite)
    assert next(iter(rows.items())) == ("test_gpu_spike", (300, "cuda:0", "exact"))
    assert rows["test_spike"][2] == "exact"
    assert rows["test_below_an_earlier_high"][2] == "sampled"
    assert "test_fails_by_itself" in rows


def test_a_pass_that_may_have_missed_a_spike_is_not_silent(suite):
    doubts = re.findall(r"^  test_suite.py::(\S+)$", suite.process.stdout, re.MULTILINE)
    assert doubts == ["test_has_no_child_and_kills_the_sampler", "test_gpu_below_a_far_high"]
    assert [suite.messages[test] for test in doubts] == [None, None]


def test_the_sampler_ends_with_the_suite(suite):
    command = Path("/proc", (suite.folder / "sampler.pid").read_text(), "cmdline")

    def has_ended():
        with suppress(OSError):
            return b"outside_sampler" not in command.read_bytes()
        return True

    assert wait_until(has_ended)


def test_workers_of_xdist_report_to_one_table(tmp_path):
    suite = run_suite(tmp_path, SMALL, "-p", "xdist", "-n", "2", "--stormlog-hungriest", "2")
    assert list(table(suite)) == ["test_unmarked[90]", "test_marked"]
    assert [name for name, message in suite.messages.items() if message] == ["test_marked"]


def test_a_recorded_suite_keeps_its_limits_and_its_own_peak(tmp_path):
    launcher = (STORMLOG, "run", "-o", "recording")
    suite = run_suite(tmp_path, SMALL, "-W", "error", launcher=launcher)
    assert [name for name, message in suite.messages.items() if message] == ["test_marked"]
    assert "hungriest" not in suite.process.stdout
    assert analysis(tmp_path / "recording")["peak_bytes"] > 90 * 2**20


def test_a_suite_that_does_not_use_it_gets_no_thread_hook_or_import(tmp_path):
    assert run_suite(tmp_path, UNUSED).messages == {"test_untouched": None}


def test_a_limit_that_comes_too_late_to_be_checked_fails_the_run(tmp_path):
    source = """
        import pytest

        @pytest.fixture
        def limited(request):
            request.applymarker(pytest.mark.memory_limit("1MiB"))

        def test_late(limited):
            pass
    """
    process = run_suite(tmp_path, source).process
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "memory_limit of test_suite.py::test_late was not checked" in process.stderr
