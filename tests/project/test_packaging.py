"""The root distribution is the sum of its five members, and imports run one way."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import stormlog
import stormlog.plugin
from support import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CORE = "stormlog-core"
MEMBERS = sorted(path.parent.name for path in ROOT.glob("stormlog-*/pyproject.toml"))
PLUGINS = [member for member in MEMBERS if member != CORE]
FRAMEWORKS = {"torch", "jax", "jaxlib", "tensorflow", "keras", "pynvml"}
HEAVY = FRAMEWORKS | {"numpy", "typer", "rich"}
# These are named to `stormlog._base.lazy.require`, and not in an import statement.
LOADED_ON_USE = {"matplotlib", "plotly", "pyarrow"}
# What each plugin may import besides the standard library, attrs and numpy.
OWN_FRAMEWORKS = {
    "stormlog-torch": {"torch"},
    "stormlog-jax": {"jax", "jaxlib"},
    "stormlog-tf": {"tensorflow", "keras"},
    "stormlog-cuda": {"pynvml"},
}


def settings(folder="."):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def project(folder="."):
    return settings(folder)["project"]


def requirements(folder):
    extras = project(folder).get("optional-dependencies", {})
    wanted = [text for extra, texts in extras.items() if extra != "dev" for text in texts]
    return {*project(folder)["dependencies"], *wanted}


def imports_of(member):
    """Each (file, dotted name) that a member imports, anywhere in its source."""
    source = ROOT / member / "src"
    for path in source.rglob("*.py"):
        package = ".".join(path.relative_to(source).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((path.name, f"{module}.{alias.name}") for alias in node.names)


def subpackage(plugin):
    (init,) = (ROOT / plugin / "src" / "stormlog").glob("*/__init__.py")
    return f"stormlog.{init.parent.name}"


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def packages_loaded_by(code, folder):
    listing = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", f"{code}\n{listing}"], cwd=folder)
    return set(output.decode().split())


def test_the_root_wheel_takes_every_members_source():
    build = settings()["tool"]["hatch"]["build"]
    assert {CORE, *OWN_FRAMEWORKS} == set(MEMBERS)
    assert sorted(build["dev-mode-dirs"]) == [f"{member}/src" for member in MEMBERS]
    assert sorted(build["targets"]["wheel"]["packages"]) == [f"{m}/src/stormlog" for m in MEMBERS]


@pytest.mark.parametrize("table", ["entry-points", "scripts"])
def test_the_root_declares_the_members_entry_points(table):
    def entries(folder):
        declared = project(folder).get(table, {})
        return list(declared.get("stormlog", {}).items() if "-" in table else declared.items())

    assert entries(".")
    assert sorted(entries(".")) == sorted(entry for member in MEMBERS for entry in entries(member))


def test_the_root_requires_what_the_members_do():
    outside = {text for member in MEMBERS for text in requirements(member) if CORE not in text}
    assert requirements(".") == outside
    assert set(project()["dependencies"]) >= set(project(CORE)["dependencies"])


def test_the_extra_all_is_the_other_extras():
    extras = project()["optional-dependencies"]
    parts = [texts for extra, texts in extras.items() if extra not in ("all", "dev")]
    assert set(extras["all"]) == {text for texts in parts for text in texts}


@pytest.mark.parametrize("folder", [".", CORE])
def test_a_plain_install_brings_no_framework(folder):
    assert not {Requirement(text).name for text in project(folder)["dependencies"]} & FRAMEWORKS


@pytest.mark.parametrize("member", MEMBERS)
def test_a_member_shares_the_roots_version_and_terms(member):
    assert project(member)["name"] == member
    assert project(member)["version"] == stormlog.__version__
    for field in ("version", "license", "requires-python", "classifiers"):
        assert project(member)[field] == project()[field]
    assert (ROOT / member / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_requires_the_core_of_its_own_version_and_no_other_member(plugin):
    ours = [text for text in requirements(plugin) if text.startswith("stormlog")]
    assert ours == [f"{CORE}=={stormlog.__version__}"]


def test_the_core_imports_no_framework():
    """scripts/check_imports checks the imports between our own packages."""
    assert [found for found in imports_of(CORE) if is_within(found[1], *FRAMEWORKS)] == []


def test_the_core_reaches_into_no_plugins_private_module():
    plugins = list(map(subpackage, PLUGINS))
    assert [
        found for found in imports_of(CORE) if is_within(found[1], *plugins) and "._" in found[1]
    ] == []


def test_at_most_three_private_modules_lie_loose_in_the_core():
    assert len(list((ROOT / CORE / "src" / "stormlog").glob("_[a-z]*.py"))) <= 3


def test_the_core_requires_exactly_what_it_imports():
    imported = {name.partition(".")[0] for _, name in imports_of(CORE)}
    required = {Requirement(text).name.replace("-", "_") for text in requirements(CORE)}
    # Only pytest loads the modules that import it.
    imported.remove("pytest")
    # cattrs imports it in a job on Python 3.10, which `attach` lends our packages.
    imported.add("exceptiongroup")
    assert (imported - sys.stdlib_module_names - {"stormlog"}) | LOADED_ON_USE == required


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_reaches_the_engine_only_through_the_public_interface(plugin):
    public = [f"stormlog.plugin.{name}" for name in stormlog.plugin.__all__]
    public += ["stormlog.__version__", "stormlog.trainers"]
    libraries = [*sys.stdlib_module_names, "attrs", "numpy", "psutil", *OWN_FRAMEWORKS[plugin]]
    # The profiler classes' base is private, so each member pins the core's version.
    allowed = [*public, "stormlog._profilers", *libraries, subpackage(plugin)]
    assert [found for found in imports_of(plugin) if not is_within(found[1], *allowed)] == []


@pytest.mark.parametrize("plugin", PLUGINS)
def test_only_a_plugins_profiler_classes_use_their_base(plugin):
    source = ROOT / plugin / "src"
    engine = [
        path
        for path in source.rglob("*.py")
        if "_profilers" not in path.parts
        and re.search(r"/_[a-z]", path.relative_to(source).as_posix())
    ]
    assert engine
    assert [path for path in engine if "_profilers" in path.read_text()] == []


@pytest.mark.parametrize(
    "code",
    [
        "import stormlog",
        "import stormlog.plugin",
        "import stormlog\nwith stormlog.phase('idle'): stormlog.step()",
        # This loads every plugin's entry point, and starts its collectors.
        "import stormlog\nwith stormlog.record('recording'): pass",
    ],
)
def test_nothing_heavy_is_loaded(code, tmp_path):
    # With a watcher it is the watcher that reads NVML. Without one, the process itself must.
    excused = {"pynvml"} if "record(" in code else set()
    assert packages_loaded_by(code, tmp_path) & HEAVY <= excused


def test_the_package_under_test_is_this_checkout():
    assert Path(stormlog.__file__).is_relative_to(ROOT / CORE)
