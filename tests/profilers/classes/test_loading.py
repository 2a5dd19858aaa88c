"""Public names load on first use, and say what to install."""

import json

import pytest
from profilers.classes.apart import python

from support import ROOT

_ATTEMPTS = """
import json, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
import stormlog
errors = {}
for code in sys.argv[2:]:
    try:
        exec(code)
    except ImportError as error:
        errors[code] = str(error)
print(json.dumps(errors))
"""
PLOT = "p = stormlog.CPUMemoryProfiler(); p.profile_function(int); stormlog.MemoryVisualizer(p)"


@pytest.mark.parametrize(
    ("absent", "remedies"),
    [
        (
            "torch jax tensorflow matplotlib plotly",
            {
                "from stormlog import GPUMemoryProfiler": '".[torch]"',
                "stormlog.MemoryTracker()": '".[torch]"',
                "import stormlog.jax as j; j.JAXProfiler()": '".[jax]"',
                "import stormlog.jax as j; j.MemoryTracker()": '".[jax]"',
                "import stormlog.tensorflow as t; t.TFMemoryProfiler()": '".[tf]"',
                f"{PLOT}.plot_memory_timeline()": "pip install plotly",
                f"{PLOT}.plot_memory_heatmap()": "pip install matplotlib",
                f"{PLOT}.export_data()": "",
                "with stormlog.CPUMemoryTracker(): pass": "",
                "import inspect; inspect.getmembers(stormlog)": "",
            },
        ),
        (
            "stormlog.torch",
            {
                "stormlog.profile_context": "pip install ./stormlog-torch",
                "stormlog.MemoryTracker()": "pip install ./stormlog-torch",
                "stormlog.get_gpu_info()": "pip install ./stormlog-torch",
                "stormlog.profiler.GPUMemoryProfiler()": "pip install ./stormlog-torch",
                "from stormlog import MemorySnapshot, get_gpu_info": "",
                "from stormlog.context_profiler import *": "",
                "import inspect; inspect.getmembers(stormlog)": "",
            },
        ),
    ],
)
def test_a_missing_package_is_named_with_its_remedy(absent, remedies, tmp_path):
    errors = json.loads(python("-c", _ATTEMPTS, absent, *remedies, cwd=tmp_path))
    assert set(errors) == {code for code, remedy in remedies.items() if remedy}
    assert [error for code, error in errors.items() if remedies[code] not in error] == []


def test_the_packages_load_no_facade_and_their_names_no_framework(tmp_path):
    program = """if True:
        import sys, stormlog, stormlog.jax, stormlog.tensorflow
        assert "stormlog._profilers" not in sys.modules
        for package in (stormlog, stormlog.jax, stormlog.tensorflow):
            [getattr(package, name) for name in package.__all__ if name != "estimate"]
        print(*sys.modules)
    """
    loaded = set(python("-c", program, cwd=tmp_path).split())
    assert "stormlog._profilers" in loaded
    assert not loaded & {"torch", "jax", "tensorflow", "matplotlib", "plotly"}


def test_with_the_core_alone_a_plugins_import_says_what_to_install(tmp_path):
    program = """if True:
        import importlib.util, sys
        sys.path[:] = [folder for folder in sys.path if not folder.startswith(tuple(sys.argv[1:]))]
        import stormlog
        assert importlib.util.find_spec("stormlog.jax") is None and not hasattr(stormlog, "jax")
        for code in ("import stormlog.jax", "import stormlog.tensorflow.tracker"):
            try:
                exec(code)
            except ModuleNotFoundError as error:
                print(error)
    """
    plugins = (ROOT / name for name in ("stormlog-jax", "stormlog-tf"))
    jax, tensorflow = python("-c", program, *plugins, cwd=tmp_path).splitlines()
    assert "pip install ./stormlog-jax" in jax and "pip install ./stormlog-tf" in tensorflow


def test_a_public_module_is_reached_without_its_import(tmp_path):
    program = "import stormlog; print(stormlog.utils.format_bytes(1536), hasattr(stormlog, 'no'))"
    assert python("-c", program, cwd=tmp_path) == "1.50 KB False\n"
