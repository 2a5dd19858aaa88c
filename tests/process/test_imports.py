"""The job gets the modules that it would get alone, and Stormlog gets its own."""

import os
import shutil
import subprocess
import sys
import threading
from importlib.util import LazyLoader, find_spec, module_from_spec
from pathlib import Path

import pytest

import stormlog
from stormlog._model.events import PluginFault
from stormlog.plugin import Collector, hookimpl
from stormlog.testing import registered
from support import wait_until, write_job

DEPENDENCIES = {"attr", "attrs", "cattrs", "pluggy", "psutil", "typing_extensions", "typer", "rich"}
# The installed script may import `re` before Stormlog has a say.
RUN = ["-c", "from stormlog.__main__ import main; main()", "run", "-o", "runs/job", "--"]


def python(folder, *arguments, **env):
    command, env = [sys.executable, *arguments], os.environ | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def same_as_bare(folder, *arguments, always_on=False, **env):
    """What the job printed, and its recording."""
    bare = python(folder, *arguments, **env)
    if always_on:
        run = python(folder, *arguments, **env, STORMLOG_RECORD="runs")
    else:
        run = python(folder, *RUN, sys.executable, *arguments, **env)
    assert (run.stdout, run.returncode) == (bare.stdout, bare.returncode), run.stderr
    assert run.stderr.startswith(bare.stderr)
    (path,) = (folder / "runs").iterdir()
    return bare.stdout, working(path)


def working(path):
    recording = stormlog.load(path)
    assert recording.timeline("python_modules"), "no recorder ran"
    assert [fault.reason for fault in recording.events(PluginFault)] == []
    return recording


def shadow(folder, names):
    """Modules and packages that are of no use to Stormlog, and say when they are run."""
    for number, name in enumerate(sorted(names)):
        path = folder / name / "__init__.py" if number % 2 else folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"print('ran {name}', flush=True)")


@pytest.fixture(scope="module")
def every_name():
    """All that Stormlog could import, but for what Python needs in order to run a job."""
    taken = python(".", "-c", "import runpy, sys; print(*sys.modules)").stdout.split()
    # setuptools has a finder for distutils.
    taken += [*sys.builtin_module_names, "distutils"]
    return sorted((sys.stdlib_module_names | DEPENDENCIES | {"org"}).difference(taken))


@pytest.mark.parametrize("way", ["sys.path", "PYTHONPATH", "script", "module", "always on"])
def test_the_job_gets_its_own_module_of_any_name(tmp_path, every_name, way):
    shadow(tmp_path / "src", every_name)
    source = f"""
        import sys
        if {way == "sys.path"}:
            sys.path.insert(0, "src")
        for name in {every_name}:
            print(getattr(__import__(name), "__file__", name))
    """
    write_job(tmp_path, source)
    write_job(tmp_path / "src", source)
    arguments = {"script": ["src/job.py"], "module": ["-m", "job"]}.get(way, ["job.py"])
    env = {"PYTHONPATH": "src"} if way in ("PYTHONPATH", "always on") else {}
    folder = tmp_path / "src" if way == "module" else tmp_path
    output, _ = same_as_bare(folder, *arguments, always_on=way == "always on", **env)
    for name in ("statistics", "platform", "threading", *DEPENDENCIES):
        assert output.count(f"ran {name}\n") == 1


def test_each_import_brings_in_what_it_would_alone(tmp_path):
    shadow(tmp_path / "src", ["bisect", "token"])
    source = """
        import sys
        def show():
            names = {name.partition(".")[0] for name in sys.modules}
            print(sorted(names - {"stormlog", "sitecustomize", "gc"}))
        show()
        import json
        show()
        import random
        sys.path.insert(0, "src")
        # Too late for this one, which `random` has imported.
        import bisect
        print(bisect.__file__)
        show()
        # It gets the job's `token`, and fails in the same lines.
        import inspect
    """
    write_job(tmp_path, source)
    output, _ = same_as_bare(tmp_path, "job.py")
    assert "ran token" in output
    assert "ran bisect" not in output


def test_a_module_that_both_use_exists_once(tmp_path):
    source = """
        import decimal, enum, pathlib, pickle, signal, threading, typing, attrs, pluggy
        import stormlog.plugin
        from stormlog._plugins import discovery
        from stormlog._process import threads
        from stormlog._capture import api

        print(threads.signal is signal, discovery.attrs is attrs, discovery.pluggy is pluggy)
        print(api.Path is pathlib.Path, api.TypeVar is typing.TypeVar)
        print(isinstance(signal.SIGINT, enum.Enum), threading.enumerate()[0].name)
        print(pickle.loads(pickle.dumps([signal.SIGINT, decimal.Decimal(1), pathlib.Path("a")])))
        print(threading.__spec__.origin, type(threading.__spec__.loader), threading.__loader__.name)
        threading.Timer(0.01, print, ["waited for at exit"]).start()
    """
    write_job(tmp_path, source)
    output, _ = same_as_bare(tmp_path, "job.py")
    assert "False" not in output
    assert output.endswith("waited for at exit\n")


def test_a_job_can_find_run_and_reload_a_module_that_the_recorder_has(tmp_path):
    source = """
        import importlib.util, runpy, sys
        spec = importlib.util.find_spec("statistics")
        print(spec.origin, len(spec.loader.get_source(spec.name)), "statistics" in sys.modules)
        print(runpy.run_module("fractions")["Fraction"](1, 2))
        import json as first
        del sys.modules["json"]
        import json
        print(json is first, importlib.reload(json) is json)
    """
    write_job(tmp_path, source)
    assert same_as_bare(tmp_path, "job.py")[0].endswith("False\n1/2\nFalse True\n")


@pytest.mark.parametrize("env", [{}, {"PYTHONPATH": "src"}])
def test_the_job_may_bring_another_version_of_a_dependency(tmp_path, env):
    for name in ("attr", "attrs", "pluggy", "psutil"):
        shutil.copytree(Path(find_spec(name).origin).parent, tmp_path / "src" / name)
    source = """
        import sys
        sys.path.insert(0, "src")
        import attr.validators, attrs, pluggy, psutil
        print(attr.validators.__file__, attrs.__file__, pluggy.__file__, psutil.__file__)
        import stormlog
        with stormlog.record(sys.argv[1] + str(psutil.Process().pid)) as run, stormlog.phase("a"):
            pass
        print([phase.path for phase in stormlog.analyze(run.path).phases])
        print(sys.modules["attrs"] is attrs, sys.modules["psutil"] is psutil)
    """
    write_job(tmp_path, source)
    output, _ = same_as_bare(tmp_path, "job.py", "block", **env)
    assert output.count(f"src{os.sep}") == 4
    assert output.endswith("[('a',)]\nTrue True\n")


LEAK = """
    import os, sys, time
    sys.path.insert(0, "src")
    import statistics, attrs

    def leak(is_found):
        import stormlog
        before, kept = set(sys.modules), []
        while len(kept) < 600 and not is_found():
            with stormlog.phase("step"):
                kept.append(b"x" * 2**20)
            time.sleep(0.02)
        try:
            bytearray(2**50)
        except MemoryError:
            pass
        print([name for name in set(sys.modules) - before if not name.startswith("stormlog")])

    def has_holder():
        for folder, _, names in os.walk("runs"):
            for name in names:
                if name.startswith("events"):
                    with open(os.path.join(folder, name), "rb") as file:
                        if b"kept in leak()" in file.read():
                            return True
"""


@pytest.mark.parametrize("way", ["run", "record"])
def test_the_recorder_works_on_and_takes_no_name_from_the_job(tmp_path, every_name, way):
    shadow(tmp_path / "src", every_name)
    if way == "run":
        ending = "os.wait() if os.fork() else leak(has_holder)"
    else:
        ending = "import stormlog\n    with stormlog.record('runs/job'): leak(has_holder)"
    write_job(tmp_path, f"{LEAK}\n    {ending}\n    import platform, psutil")
    run = python(tmp_path, *([*RUN, sys.executable] if way == "run" else []), "job.py")
    lines = run.stdout.splitlines()
    assert lines[:5] == ["ran statistics", "ran attrs", "[]", "ran platform", "ran psutil"]
    assert set(lines[5:]) <= {"ran platform", "ran psutil"}
    working(tmp_path / "runs" / "job")
    events = "".join(path.read_text() for path in tmp_path.glob("runs/job/*/events-*"))
    assert "kept in leak()" in events


def test_a_spawned_child_gets_the_jobs_modules_and_a_recorder(tmp_path):
    shadow(tmp_path / "src", ["statistics", "attrs"])
    source = """
        import multiprocessing, sys

        def work():
            import attrs, statistics, stormlog
            with stormlog.phase("in the child"):
                pass

        if __name__ == "__main__":
            sys.path.insert(0, "src")
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
    """
    write_job(tmp_path, source)
    output, recording = same_as_bare(tmp_path, "job.py")
    assert output == "ran attrs\nran statistics\n"
    assert [phase.path for phase in stormlog.analyze(recording).phases] == [("in the child",)]


def test_a_plugin_neither_takes_a_name_from_the_job_nor_runs_its_file(install, tmp_path):
    source = """
        import attrs, csv, warnings

        @attrs.frozen(kw_only=True)
        class Late(Event):
            kind = "late"
            outcome: str

        class Importer(Collector):
            def sample(self):
                if os.path.exists("ready"):
                    try:
                        with warnings.catch_warnings():
                            import colorsys
                    except ImportError as error:
                        self.sink.declare(Late(outcome=f"{csv.QUOTE_ALL} {error}"))
                    open("tried", "w").close()
                return {}

        @hookimpl
        def stormlog_collectors():
            return [Importer()]
    """
    install("late", source)
    shadow(tmp_path / "src", ["attrs", "csv", "colorsys"])
    job = """
        import os, sys, time
        sys.path.insert(0, "src")
        open("ready", "w").close()
        while not os.path.exists("tried"):
            time.sleep(0.01)
        import attrs, csv
    """
    write_job(tmp_path, job)
    assert python(tmp_path, *RUN, sys.executable, "job.py").stdout == "ran attrs\nran csv\n"
    events = "".join(path.read_text() for path in tmp_path.glob("runs/job/*/events-*"))
    assert "1 the job has a module of its own named colorsys" in events


def test_a_part_that_is_taken_from_a_package_is_imported(tmp_path):
    source = """
        from urllib import parse
        from importlib import reload, util
        print(reload(parse).__name__, reload(util).__name__)
    """
    write_job(tmp_path, source)
    assert same_as_bare(tmp_path, "job.py")[0] == "urllib.parse importlib.util\n"


def test_a_module_that_stormlog_does_not_need_stays_in_place_while_it_loads(tmp_path):
    """psutil looks for itself in `sys.modules` at each reading, on any thread."""
    shadow(tmp_path / "src", ["psutil"])
    source = """
        import sys
        sys.path.insert(0, "src")
        import psutil

        seen = set()
        sys.addaudithook(lambda *event: seen.add(sys.modules.get("psutil") is psutil))
        import stormlog
        with stormlog.record():
            pass
        print(seen)
    """
    write_job(tmp_path, source)
    assert python(tmp_path, "job.py").stdout == "ran psutil\n{True}\n"


def test_the_rest_of_stormlog_works_beside_the_recorder(tmp_path):
    source = """
        import stormlog
        with stormlog.record("recording"):
            from stormlog import CPUMemoryProfiler, TelemetryEventV2
            print(CPUMemoryProfiler().profile_function(int).name)
    """
    write_job(tmp_path, source)
    assert python(tmp_path, "job.py").stdout == "int\n"


def test_the_jobs_threads_may_import_while_stormlog_loads(tmp_path):
    shadow(tmp_path / "src", ["statistics"])
    source = """
        import sys, threading
        sys.path.insert(0, "src")
        import statistics as mine
        from stormlog._isolation import own_imports

        def work():
            import fractions, json.tool, statistics
            print(statistics is mine)

        with own_imports():
            import json, statistics
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        print(statistics.mean([1]), sys.modules["statistics"] is mine, sys.modules["json"] is json)
    """
    write_job(tmp_path, source)
    assert python(tmp_path, "job.py").stdout == "ran statistics\nTrue\n1 True True\n"


@pytest.mark.parametrize("way", ["earlier", "statement", "lazily", "by hand"])
def test_a_collector_hears_of_an_import_on_the_jobs_thread(tmp_path, monkeypatch, request, way):
    name, heard = f"awaited_{way[0]}", []
    # Slow enough for the recorder to look while it runs.
    write_job(tmp_path, f"import time; time.sleep({0.7 * (way == 'lazily')}); x = 1", f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop(name))

    class Waiting(Collector):
        def start(self):
            self.sink.when_imported(name, lambda m: heard.append((threading.get_ident(), m.x)))

    class Plugin:
        @hookimpl
        def stormlog_collectors(self):
            return [Waiting()]

    if way == "earlier":
        __import__(name)
    with registered(Plugin()), stormlog.record(tmp_path / "recording"):
        if way in ("earlier", "statement"):
            __import__(name)
        else:
            spec = find_spec(name)
            spec.loader = LazyLoader(spec.loader) if way == "lazily" else spec.loader
            module = sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            assert module.x
            wait_until(lambda: heard)
        assert heard == [(threading.get_ident(), 1)]
