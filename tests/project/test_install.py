"""Each way to install Stormlog gives one that works outside the checkout."""

import json
import os
import shutil
import subprocess
import tarfile
import venv
import zipfile
from email import message_from_bytes
from importlib import metadata

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

import stormlog
from support import ROOT, write_job

TIMEOUT_S = 600
MEMBERS = sorted(path.parent.name for path in ROOT.glob("stormlog-*/pyproject.toml"))
EXAMPLE_PLUGIN = "examples/spike-analyzer"
# What `pip --python` runs, after a start of its own.
PIP_RUNNER = metadata.distribution("pip").locate_file("pip/__pip-runner__.py")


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
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    call(*git, "init", cwd=folder)
    call(*git, "add", ".", cwd=folder)
    call(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheelhouse(source, tmp_path_factory):
    """Our wheels, each built from its sdist."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    for project in [".", *MEMBERS, EXAMPLE_PLUGIN]:
        unpacked = tmp_path_factory.mktemp("sdist")
        (sdist,) = SdistBuilder(str(source / project)).build(directory=str(unpacked))
        with tarfile.open(sdist) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(unpacked)
        builder = WheelBuilder(sdist.removesuffix(".tar.gz"))
        list(builder.build(directory=str(folder), versions=["standard"]))
    return folder


def wheel(wheelhouse, name):
    (path,) = wheelhouse.glob(f"{name.replace('-', '_')}-*.whl")
    return path


def packaged_files(wheelhouse, name):
    with zipfile.ZipFile(wheel(wheelhouse, name)) as archive:
        return [path for path in archive.namelist() if ".dist-info/" not in path]


def read_info(wheelhouse, name, file):
    info = f"{name.replace('-', '_')}-{stormlog.__version__}.dist-info"
    with zipfile.ZipFile(wheel(wheelhouse, name)) as archive:
        return archive.read(f"{info}/{file}")


def fields_of(wheelhouse, name):
    return message_from_bytes(read_info(wheelhouse, name, "METADATA"))


def required(texts, extras=()):
    """Those of these requirements that apply to this Python, with these extras."""
    return [
        each
        for each in map(Requirement, texts or ())
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


class Environment:
    """A new virtual environment, and a folder to work in.

    Its installs use no index, where a distribution of one of our names would be a stranger's.
    """

    def __init__(self, folder, wheelhouse):
        self.folder, self._wheelhouse = folder, wheelhouse
        venv.create(folder / "venv", symlinks=True)
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        self._borrowed = folder / "borrowed"
        self._borrowed.mkdir()
        (self.site / "borrowed.pth").write_text(f"{self._borrowed}\n")

    def borrow(self, *requirements):
        """Link to the test run's own copies, which is far quicker than to install them again."""
        for requirement in requirements:
            distribution = metadata.distribution(requirement.name)
            tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
            new = [top for top in tops if not (self._borrowed / top).exists()]
            for top in new:
                (self._borrowed / top).symlink_to(distribution.locate_file(top))
            if new or requirement.extras:
                self.borrow(*required(distribution.requires, requirement.extras))

    def borrow_for(self, *names):
        """Only what these wheels of ours declare, so that a missing requirement shows."""
        for name in names:
            texts = fields_of(self._wheelhouse, name).get_all("Requires-Dist")
            self.borrow(*(each for each in required(texts) if each.name not in MEMBERS))

    def run(self, program, *arguments):
        return call(self.folder / "venv" / "bin" / program, *arguments, cwd=self.folder)

    def pip(self, *arguments):
        return self.run("python", PIP_RUNNER, "--isolated", *arguments)

    def install(self, *arguments):
        self.pip("install", "--no-compile", "--no-index", "--no-build-isolation", *arguments)

    def ours(self):
        return sorted(path.name for path in self.site.glob("*stormlog*"))

    def install_problems(self):
        code = "from stormlog._cli import installation as i; print(*i.install_problems())"
        return self.run("python", "-c", code).strip()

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
    assert read_info(wheelhouse, name, "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    fields = fields_of(wheelhouse, name)
    assert fields["License-Expression"] == "MIT"
    assert name in fields.get_payload().lower()


def test_the_root_wheel_takes_a_plugin_runs_the_main_job_and_leaves_nothing(
    environment, wheelhouse
):
    environment.borrow_for("stormlog")
    environment.install(wheel(wheelhouse, "stormlog"))
    environment.install(wheel(wheelhouse, "spike-analyzer"))
    environment.pip("check")
    plugins = environment.plugins()
    assert [plugins[name]["state"] for name in ("torch", "jax", "tensorflow")] == ["idle"] * 3
    assert (plugins["host"]["distribution"], plugins["spikes"]["state"]) == ("stormlog", "ready")
    assert json.loads(environment.run("stormlog", "doctor", "--format", "json"))["problems"] == []
    assert environment.finds_the_leak_in("train_numpy.py")

    environment.pip("uninstall", "--yes", "stormlog")
    assert environment.ours() == []


@pytest.mark.parametrize("way", ["git", "editable"])
def test_an_install_from_source_stands_for_every_member(environment, source, wheelhouse, way):
    environment.borrow_for("stormlog")
    environment.borrow(Requirement("hatchling"))
    environment.install(*([f"git+{source.as_uri()}"] if way == "git" else ["-e", source]))
    # As a plugin may ask for them.
    members = [f"{member}=={stormlog.__version__}" for member in MEMBERS]
    environment.install(wheel(wheelhouse, "spike-analyzer"), *members)
    environment.pip("check")
    plugins = environment.plugins()
    assert (plugins["host"]["distribution"], plugins["spikes"]["state"]) == ("stormlog", "ready")


@pytest.mark.parametrize("order", [1, -1], ids=["member last", "root last"])
def test_a_mix_of_the_routes_is_reported_and_can_be_undone(environment, wheelhouse, order):
    environment.borrow_for("stormlog")
    for name in ["stormlog", "stormlog-core"][::order]:
        environment.install(wheel(wheelhouse, name))
    assert "Both stormlog and stormlog-core are installed" in environment.install_problems()
    for name in ["stormlog", "stormlog-core"]:
        environment.pip("uninstall", "--yes", name)
    assert environment.ours() == []


def test_three_members_run_the_main_job_without_pytorch_or_tensorflow(environment, wheelhouse):
    members = "stormlog-core", "stormlog-jax", "stormlog-cuda"
    environment.borrow_for(*members)
    environment.install(*(wheel(wheelhouse, name) for name in members))
    assert environment.install_problems() == ""
    absent = ("torch", "tensorflow", "stormlog.torch", "stormlog.tensorflow")
    assert environment.can_import("jax", "pynvml", *absent) == ["jax", "pynvml"]
    plugins = environment.plugins()
    assert (plugins["jax"]["distribution"], plugins["jax"]["state"]) == ("stormlog-jax", "ready")
    assert plugins["cuda"]["distribution"] == "stormlog-cuda"
    assert environment.finds_the_leak_in("train_jax.py")


def test_a_third_party_analyzer_works_beside_the_core_alone(environment, source, wheelhouse):
    environment.borrow_for("stormlog-core")
    environment.borrow(Requirement("pytest"))
    environment.install("--find-links", wheelhouse, "spike-analyzer[test]")
    environment.pip("check")
    plugins = environment.plugins()
    assert {row["distribution"] for row in plugins.values()} == {"stormlog-core", "spike-analyzer"}
    assert plugins["spikes"]["provides"] == ["analyzers"]
    environment.run("python", "-m", "pytest", source / EXAMPLE_PLUGIN)

    job = """
        import mmap, time
        # To fill new pages can take seconds, which is no spike. These exist, and count in each map.
        with open("pages", "w+b", buffering=0) as file:
            file.write(bytes(2**22))
            time.sleep(2)
            maps = [mmap.mmap(file.fileno(), 0) for _ in range(64)]
        for pages in maps:
            pages[:: mmap.PAGESIZE]
        del maps, pages
        time.sleep(2)
    """
    spike = environment.findings_of(write_job(environment.folder, job))["spike"]
    assert spike["bytes"] == pytest.approx(2**28, rel=0.05)
