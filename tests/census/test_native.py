"""Windows of allocations: what they find, and that they leave the job as it was."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stormlog._census.native.symbols import plain_name
from stormlog._census.resizing import resizes_in_place
from stormlog._model.observations import UnfreedSite
from stormlog._process.host.mappings import mapped_files
from support import MIB, write_job

needs_memray = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info < (3, 11, 1), reason="memray is not used here"
)


def is_lost(site):
    return UnfreedSite(bytes=site["bytes"], blocks=site["blocks"], lost=site["lost"]).is_lost


def blamed_in(scene, **env):
    command = [sys.executable, Path(__file__).with_name("crash_scenes.py"), scene]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


@pytest.fixture(scope="module")
def outcomes(outcomes_of):
    return outcomes_of("native_scenes.py")


@pytest.fixture
def site_at(outcomes):
    def site_at(text):
        sites = outcomes["four lines"]
        return next((s for s in sites if s["location"] and text in s["location"]["source"]), None)

    return site_at


@needs_memray
def test_a_lost_array_gets_its_line_its_library_and_its_native_function(site_at):
    site = site_at("np.ones(5000)")
    assert site["bytes"] == pytest.approx(200 * 40_000, rel=0.3)
    assert site["library"]["name"] == "numpy"
    assert site["library"]["file"].endswith(".so")
    assert "array_empty" in site["calls"]
    assert is_lost(site)


@needs_memray
def test_lost_blocks_are_told_from_those_that_a_table_keeps(site_at):
    assert is_lost(site_at("malloc(3000)"))
    assert site_at("malloc(2000)")["lost"] == 0


@needs_memray
def test_the_collectors_own_links_do_not_keep_a_lost_list(site_at):
    assert is_lost(site_at("[None] * 200"))


@needs_memray
def test_what_is_freed_again_is_not_named(site_at):
    assert site_at("100_000") is None


@needs_memray
def test_the_jobs_profiler_goes_on(outcomes):
    assert outcomes["profiler"] == [True, "the job runs a profiler of its own"]


@needs_memray
def test_a_window_leaves_nothing_in_the_job_or_its_fork(outcomes):
    left = [outcomes[name] for name in ("fork", "modules", "profilers", "slots", "stderr")]
    assert left == [0, [], [], [], ""]


@needs_memray
def test_a_library_that_is_loaded_is_not_loaded_again_from_elsewhere(outcomes):
    assert outcomes["library"] is True


@needs_memray
def test_a_callback_does_not_bring_the_profile_function_back(outcomes):
    assert outcomes["callback"] is False


@needs_memray
def test_a_window_ends_before_the_job_can_start_a_rival(outcomes):
    assert outcomes["tracemalloc"] is False


@needs_memray
def test_no_window_is_open_while_python_code_holds_the_loaders_lock(outcomes):
    assert outcomes["threadpoolctl"] is False
    assert outcomes["listing"] == "the job was listing its libraries"


@needs_memray
def test_there_is_no_window_where_a_profile_function_would_do_harm(outcomes):
    assert "greenlet" in outcomes["greenlet"]
    assert "not UTF-8" in outcomes["latin-1"]
    assert ("debugger" in outcomes["debugger"]) == (sys.version_info < (3, 12))
    assert ("resize()" in outcomes["resize"]) == (sys.version_info < (3, 12))


@needs_memray
@pytest.mark.parametrize(
    "scene",
    [
        "a_collection_is_due",
        "a_task_is_being_cancelled",
        "a_variable_is_about_to_be_dropped",
        "a_library_has_its_own_allocator",
        "a_library_sets_its_own_allocator",
        "a_threads_name_is_no_text",
        "a_debugger_starts_and_quits",
    ],
)
def test_a_window_crashes_no_job_and_still_finds_its_leak(scene):
    assert blamed_in(scene, PYTHONMALLOC="debug") == ["malloc(3000)"]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only 3.11 treats these calls alike")
@pytest.mark.parametrize(
    ("arguments", "is_an_arrays"),
    [("9", True), ("9, refcheck=True", True), ("len(x, axis=0)", True), ("9, axis=0", False)],
)
def test_a_resize_with_another_keyword_is_no_arrays(tmp_path, arguments, is_an_arrays):
    script = write_job(tmp_path, "data.re" + f"size({arguments})")
    assert resizes_in_place(str(script)) == is_an_arrays


LOADS_AFTER_A_WINDOW = """
import ctypes, sys, time
from stormlog._census.native.window import trace_allocations
from stormlog._process.threads import within

capture, _ = within(600, lambda: trace_allocations(0.01, time.sleep, id, with_objects=True))
print(bool(capture), ctypes.CDLL(sys.argv[1]).version())
"""


@pytest.fixture
def built(tmp_path):
    def built(name, source, *options):
        files = "-o", tmp_path / name, write_job(tmp_path, source, "source.c")
        subprocess.run(["cc", "-shared", "-fPIC", *files, *options], check=True)
        return tmp_path / name

    return built if shutil.which("cc") else pytest.skip("needs cc")


ANOTHER_ALLOCATOR = """
#include <stdlib.h>
#include <sys/mman.h>
int posix_memalign(void **to, size_t unit, size_t size) {
    return !(*to = aligned_alloc(unit, size));
}
void *its_mmap(void) { return mmap; }
void *its_malloc(void) { return malloc; }
"""
WHAT_IS_REPLACED = """
import ctypes, time
from stormlog._census.native.window import trace_allocations
from stormlog._process.interpreter import end_profiling, own_profilers
from stormlog._process.threads import within

addresses = lambda: (ctypes.pythonapi.its_mmap(), ctypes.pythonapi.its_malloc())
usual = addresses()

def rest(seconds):
    if own_profilers:
        print([now != before for now, before in zip(addresses(), usual)])
        end_profiling()
    time.sleep(seconds)

within(600, lambda: trace_allocations(600, rest, id, with_objects=True))
"""


@needs_memray
def test_another_allocator_maps_its_memory_unseen_since_it_holds_its_lock(built):
    env = os.environ | {"LD_PRELOAD": str(built("allocator.so", ANOTHER_ALLOCATOR))}
    command = [sys.executable, "-c", WHAT_IS_REPLACED]
    assert subprocess.check_output(command, env=env, text=True) == "[False, True]\n"


@needs_memray
def test_a_library_can_bring_its_own_cpp_runtime_after_a_window(tmp_path, built):
    name = "libstdc++.so.6"
    runtime = built(name, "int newer(void) { return 99; }", f"-Wl,-soname,{name}")
    source = "int newer(void); int version(void) { return newer(); }"
    library = built("library.so", source, runtime, f"-Wl,-rpath,{tmp_path}")
    command = [sys.executable, "-c", LOADS_AFTER_A_WINDOW, library]
    assert subprocess.check_output(command, text=True) == "True 99\n"


CLOSES_ALL = """
import os, sys, tempfile, time
from stormlog._base.errors import StoppedError
from stormlog._census.native.window import trace_allocations
from stormlog._process.interpreter import end_profiling, own_profilers
from stormlog._process.threads import within

def window(meanwhile=list):
    def rest(seconds):
        if own_profilers:
            meanwhile()
            end_profiling()
        time.sleep(seconds)
    assert within(600, lambda: trace_allocations(600, rest, id, with_objects=True))[0]

def close_all():
    os.closerange(3, 100)
    for _ in range(20):
        files.append(tempfile.TemporaryFile(buffering=0))
        os.pwrite(files[-1].fileno(), b"data", 0)

files, own_pipe = [], []
if sys.argv[1] == "during":
    window(close_all)
else:
    window(lambda: own_pipe.extend(os.pipe2(os.O_NONBLOCK)))
    os.close(own_pipe[0])
    window()
    close_all()
try:
    window()
except StoppedError as error:
    print(error)
print({file.read() for file in files})
"""


@needs_memray
@pytest.mark.parametrize("when", ["during", "after"])
def test_a_job_that_closes_all_descriptors_keeps_the_files_that_get_their_numbers(when):
    command = [sys.executable, "-c", CLOSES_ALL, when]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert output.splitlines() == ["the job has closed descriptors that memray needs", "{b'data'}"]


@needs_memray
def test_a_window_opens_where_the_cpp_runtime_is_as_large_as_condas(tmp_path):
    ctypes.CDLL(name := "libstdc++.so.6")
    (path,) = {file.path for file in mapped_files() if name.encode() in file.path}
    (tmp_path / name).write_bytes(Path(os.fsdecode(path)).read_bytes() + bytes(24 * MIB))
    assert blamed_in("a_collection_is_due", LD_LIBRARY_PATH=str(tmp_path)) == ["malloc(3000)"]


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("array_empty", "array_empty"),
        ("void ns::run<true, ns::t<int> >(ns::tensor const&) const", "ns::run"),
        ("(anonymous namespace)::grow(int) [clone .cold]", "grow"),
        ("decode.constprop.0", "decode"),
        ("krate::Model::merge::h80e5df1d0c82dc44", "krate::Model::merge"),
        ("_$LT$krate..Bpe$u20$as$u20$krate..Model$GT$::run::h4c8f60b324a04035", "krate::Bpe::run"),
        ("<unknown>", None),
    ],
)
def test_a_native_function_is_named_without_its_types(symbol, name):
    assert plain_name(symbol) == name
