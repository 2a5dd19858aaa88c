"""`info`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from stormlog._profilers.commands.console import say
from stormlog._profilers.profiling.units import format_bytes

_SPELLINGS = {"tensorflow": "TensorFlow", "pytorch": "PyTorch", "rocm": "ROCm", "cudnn": "cuDNN"}
_CAPITALS = ("cpu", "gpu", "cuda", "mps", "jax", "tf", "gb", "id", "rss")


def run(options: Namespace) -> int:
    tool = options.tool
    say(f"{tool.title} - System Information", "=" * 50, *_lines(tool.information(options)))
    return 0


def environment(options: Namespace) -> dict[str, Any]:
    """The content of a bundle's environment.json."""
    unmeasured = {"fragmentation": {"note": "see diagnostic_summary.json"}}
    return {**options.tool.environment(options), **unmeasured}


def _lines(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in facts.items():
        words = (
            _SPELLINGS.get(w, w.upper() if w in _CAPITALS else w.title()) for w in name.split("_")
        )
        label = f"{indent}{' '.join(words)}:"
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from [label, *_lines(value, indent + "  ")] if value else ()
        elif isinstance(value, int) and "memory" in name and value > 1024:
            yield f"{label} {format_bytes(value)}"
        elif value is not None:
            yield f"{label} {value:.2f}" if isinstance(value, float) else f"{label} {value}"
