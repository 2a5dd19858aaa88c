"""Each way to install Stormlog gives one that works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from email import message_from_bytes

import pytest

import stormlog
from support import ROOT, write_job

TIMEOUT_S = 600
MEMBERS = sorted(path.parent.name for path in ROOT.glob("stormlog-*/pyproject.toml"))
EXAMPLE_PLUGIN = "examples/spike-analyzer"


def call(*command, cwd):
    # Nothing of the environment that runs the tests may show through.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**environment, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, so that changes are tested before their commit."""
    folder = tmp_path_factory.mktemp("source")
    for name in [*MEMBERS, "examples"]:
        shutil.copytree(ROOT / name, folder / name)
    for name in ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    call(*git, "init", cwd=folder)
    call(*git, "add", ".", cwd=folder)
    call(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheelhouse(source, tmp_path_factory):
    """Our wheels, each built from its sdist, and everything else that these tests install.

    The installs use no index, where a distribution of one of our names would be a stranger's.
    """
    folder = tmp_path_factory.mktemp("wheelhouse")
    for project in [".", *MEMBERS, EXAMPLE_PLUGIN]:
        call(sys.executable, "-m", "build", "--no-isolation", "-o", folder, project, cwd=source)
    ours = [wheel(folder, name) for name in ("stormlog-core", "stormlog-jax", "stormlog-cuda")]
    call(sys.executable, "-m", "pip", "download", *ours, "hatchling", "pytest", cwd=folder)
    return folder


def wheel(wheelhouse, name):
    (path,) = wheelhouse.glob(f"{name.replace('-', '_')}-*.whl")
    return path


def packaged_files(wheelhouse, name):
    with zipfile.ZipFile(wheel(wheelhouse, name)) as archive:
        return [path for path in archive.namelist() if ".dist-info/" not in path]


class Environment:
    """A new, empty virtual environment, and a folder to work in."""

    def __init__(self, folder, wheelhouse):
        self.folder, self._wheelhouse = folder, wheelhouse
        venv.create(folder / "venv", symlinks=True)

    def run(self, program, *arguments):
        return call(self.folder / "venv" / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "install"]
        options = ["--no-compile", "--no-index", "--find-links", self._wheelhouse]
        call(*pip, *options, *arguments, cwd=self.folder)

    def can_import(self, *modules):
        code = f"import importlib.util as u; print(*filter(u.find_spec, {modules}))"
        return self.run("python", "-c", code).split()

    def plugins(self):
        rows = json.loads(self.run("stormlog", "plugins", "--format", "json"))
        assert [row for row in rows if row["state"] == "failed"] == []
        return {row["name"]: row for row in rows}

    def findings_of(self, script, *arguments):
        self.run("stormlog", "run", "-o", "recording", script, *arguments)
        report = json.loads(self.run("stormlog", "analyze", "recording", "--format", "json"))
        assert [note for note in report["notes"] if "outside" in note or "failed" in note] == []
        return {finding["kind"]: finding for finding in report["findings"]}

    def finds_the_leak_in(self, example):
        shutil.copy(ROOT / "examples" / example, self.folder)
        return "leak" in self.findings_of(example, "--leak", "--steps", 250)


@pytest.fixture
def environment(tmp_path, wheelhouse):
    return Environment(tmp_path, wheelhouse)


def test_the_members_share_out_the_root_wheels_files(wheelhouse):
    shares = [path for member in MEMBERS for path in packaged_files(wheelhouse, member)]
    assert sorted(shares) == sorted(packaged_files(wheelhouse, "stormlog"))
    assert {"stormlog/py.typed", "stormlog/_capture/boot/sitecustomize.py"} <= set(shares)


@pytest.mark.parametrize("name", ["stormlog", *MEMBERS])
def test_a_wheel_carries_its_readme_and_licence(wheelhouse, name):
    info = f"{name.replace('-', '_')}-{stormlog.__version__}.dist-info"
    with zipfile.ZipFile(wheel(wheelhouse, name)) as archive:
        metadata = message_from_bytes(archive.read(f"{info}/METADATA"))
        assert archive.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert metadata["License-Expression"] == "MIT"
    assert name in metadata.get_payload().lower()


def test_the_root_wheel_runs_the_main_job_with_no_framework(environment, wheelhouse):
    environment.install(wheel(wheelhouse, "stormlog"))
    plugins = environment.plugins()
    assert [plugins[name]["state"] for name in ("torch", "jax", "tensorflow")] == ["idle"] * 3
    assert environment.finds_the_leak_in("train_numpy.py")


def test_an_install_from_a_git_url_runs_the_main_job_and_takes_a_plugin(environment, source):
    environment.install(f"git+{source.as_uri()}")
    environment.install("--no-deps", "spike-analyzer")
    plugins = environment.plugins()
    assert (plugins["host"]["distribution"], plugins["spikes"]["state"]) == ("stormlog", "ready")
    assert environment.finds_the_leak_in("train_numpy.py")


def test_three_members_run_the_main_job_without_pytorch_or_tensorflow(environment):
    environment.install("stormlog-core", "stormlog-jax", "stormlog-cuda")
    absent = ("torch", "tensorflow", "stormlog.torch", "stormlog.tensorflow")
    assert environment.can_import("jax", "pynvml", *absent) == ["jax", "pynvml"]
    plugins = environment.plugins()
    assert (plugins["jax"]["distribution"], plugins["jax"]["state"]) == ("stormlog-jax", "ready")
    assert plugins["cuda"]["distribution"] == "stormlog-cuda"
    assert environment.finds_the_leak_in("train_jax.py")


def test_a_third_party_analyzer_works_beside_the_core_alone(environment, source):
    environment.install("spike-analyzer[test]")
    plugins = environment.plugins()
    assert {row["distribution"] for row in plugins.values()} == {"stormlog-core", "spike-analyzer"}
    assert plugins["spikes"]["provides"] == ["analyzers"]
    environment.run("pytest", source / EXAMPLE_PLUGIN)

    job = """
        import time
        time.sleep(2)
        b"x" * 2**28
        time.sleep(2)
    """
    spike = environment.findings_of(write_job(environment.folder, job))["spike"]
    assert spike["bytes"] == pytest.approx(2**28, rel=0.05)
