"""Variables that no line will read again."""

import textwrap
import time

import attrs
import numpy as np
import pytest
from censuses import Censuses

from support import MIB

SURVEYOR = attrs.evolve(Censuses().surveyor, seeks_unused=True)


@pytest.fixture(params=["script", "function"])
def unused(request, tmp_path):
    """What a census at `look()` finds, with the line after which each can go."""

    def run(source):
        source = textwrap.dedent(source).strip("\n")
        if is_function := request.param == "function":
            source = f"def main():\n{textwrap.indent(source, '    ')}\nmain()"
        (path := tmp_path / "job.py").write_text(source)
        found = []
        names = {"__name__": "__main__", "large": lambda: np.ones(20 * MIB, np.uint8)}
        names["look"] = lambda: found.extend(SURVEYOR.take(time.sleep).unused)
        exec(compile(source, str(path), "exec"), names)
        return [
            (" ".join(sorted(e.variables)), e.done_line - is_function, e.bytes["host"] // MIB)
            for e in found
        ]

    return run


def test_a_variable_is_unused_after_its_last_line(unused):
    source = """
        raw = large()
        mean = raw.mean(
            axis=0,
        )
        for _ in range(1):
            look()
    """
    assert unused(source) == [("raw", 4, 20)]


def test_one_that_a_loop_used_goes_after_the_loop(unused):
    source = """
        raw = large()
        for _ in range(2):
            raw.sum()
            print
        look()
    """
    assert unused(source) == [("raw", 4, 20)]


def test_every_name_that_leads_to_it_has_to_go(unused):
    source = """
        path = ["last.pt"]
        saved = {"model": {"weight": large()}, "from": len(path)}
        weights = saved["model"]
        look()
    """
    assert unused(source) == [("saved weights", 3, 20)]


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("raw = large()\nif large:\n    raw.sum()\nelse:\n    pass\nlook()", 5),
        ("if large:\n    raw = large()\n    raw.sum()\n    pass\nlook()", 3),
        ("raw = large()\nwith memoryview(b''):\n    raw.sum()\n    look()", 3),
    ],
)
def test_it_goes_where_it_is_sure_to_be_there(unused, source, line):
    assert unused(source) == [("raw", line, 20)]


@pytest.mark.parametrize(
    "source",
    [
        "raw = large()\nlook()\nraw.sum()",
        "raw = large()\nfor _ in [0]:\n  try:\n    raw.sum(); look(); break\n  except: pass",
        "raw = large()\nfor _ in range(1):\n    raw.sum()\n    look()",
        "raw = large()\nfor _ in raw[:1]:\n    look()",
        "raw = large()\nloader = [raw]\nlook()\nlen(loader)",
        "raw = large()\ntrain = raw[:100]\nlook()\ntrain.sum()",
        "raw = large()\ndef later(): return raw\nlook()",
        "raw = large()\nlook()\n[raw[n] for n in range(2)]",
        "raw = large()\ntry:\n    look()\nexcept ValueError:\n    raw.sum()",
        "raw = large()\nmax(0, *[len(raw)],\n    look() or 0)",
    ],
)
def test_what_may_be_read_or_is_held_elsewhere_is_not(unused, source):
    assert unused(source) == []
