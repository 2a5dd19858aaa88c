from copy import copy

import pytest

import stormlog
from stormlog._plugins.discovery import discover, extra_plugins


@pytest.fixture(scope="session")
def installed():
    return discover()


@pytest.fixture(autouse=True)
def plugins_are_found_once(installed, monkeypatch):
    """Finding them takes far longer than reading a small file."""

    def found():
        return discover() if extra_plugins else list(map(copy, installed))

    for module in ("stormlog._plugins.load", "stormlog._analysis.report"):
        monkeypatch.setattr(f"{module}.discover", found)


@pytest.fixture
def read(tmp_path):
    """Analyse some content, from a file whose name says nothing about it."""

    def analysed(content, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return stormlog.analyze(stormlog.load(path, **options))

    return analysed
