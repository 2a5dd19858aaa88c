import pytest

import stormlog


@pytest.fixture
def read(tmp_path):
    """Analyse some content, from a file whose name says nothing about it."""

    def analysed(content, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return stormlog.analyze(stormlog.load(path, **options))

    return analysed
