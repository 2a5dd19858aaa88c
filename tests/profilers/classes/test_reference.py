"""The API reference builds from the source."""

import re

from profilers.classes.apart import python

import stormlog
import stormlog.jax
import stormlog.tensorflow
from support import ROOT


def test_the_reference_describes_every_public_name(tmp_path):
    # TensorFlow takes long to import, and the reference must build without it.
    script = str(ROOT / "scripts" / "api_reference.py")
    run = f"import runpy; runpy.run_path({script!r}, run_name='__main__')"
    python("-c", f"import sys; sys.modules['tensorflow'] = None; {run}", cwd=tmp_path)
    text = (tmp_path / "build" / "api.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))
    for package in (stormlog, stormlog.jax, stormlog.tensorflow):
        named = set(
            re.findall(r"^(?:### .*\.|- `)(\w+)(?:$|` is )", sections[package.__name__], re.M)
        )
        assert set(package.__all__) - named == {"__version__"}
    assert "CPUMemoryTracker(sampling_interval: float = 0.5, max_events: int = 10000" in text
    assert "- `clear_events() -> None` Forget the events, the peak and the totals." in text
    assert "._profilers" not in text
