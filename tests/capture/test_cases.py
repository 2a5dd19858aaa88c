"""Whole jobs under `stormlog run`. Each states its finding in an `# expect:` line."""

import re
from pathlib import Path

import pytest
from long_tests import long_case

from support import KERAS_EXTRAS, ROOT, run_job, without

CASES = [
    long_case(case) if "keras" in case.stem else case
    for case in sorted(Path(__file__).with_name("cases").glob("*.py"))
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_the_case_gets_its_verdict(case, tmp_path):
    source = case.read_text()
    kind, *pairs = re.search(r"# expect: (.*)", source)[1].split()
    wanted = dict(pair.split("=") for pair in pairs)
    env = without(*KERAS_EXTRAS) if "keras" in source else {"PYTHONPATH": str(ROOT / "tests")}
    run = run_job(tmp_path, source, env=env)
    if kind == "healthy":
        assert run.alarms == []
        assert "at this rate" not in run.process.stderr
        return
    finding = next(alarm for alarm in run.alarms if alarm["kind"] == kind)
    assert finding["cause"] == wanted["cause"]
    assert wanted.get("holder", "") in (finding["holder"] or "")
    assert finding["process"]["role"] == wanted.get("process", "main")
    if "# blame" in source:
        assert finding["location"]["line"] == run.line_of("# blame")
