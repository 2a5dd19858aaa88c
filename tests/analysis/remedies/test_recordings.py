"""From a recording to its remedies."""

import json

import attrs
import pytest
from tracing import HEADER

import stormlog
from stormlog._model.peak import PartSeen, PeakTraced, RunnerUpTraced
from stormlog._storage.retention.rollup import roll_events
from stormlog.plugin import PeakPart
from support import MIB, ROOT, cli, run_job

JOB = """
import numpy as np
raw = traced(np.ones((100, 2**17)))
sample = raw[:2].copy()
work = traced(np.ones((120, 2**17)))
counted()
written('"unused"')
del work
seen()
sample.sum()
later = np.ones((80, 2**17))
seen()
del later
seen()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return run_job(folder, HEADER + JOB, env={"PYTHONPATH": str(ROOT / "tests")})


def test_unused_data_is_deleted_at_its_line(run):
    best = stormlog.analyze(run.folder).peak.remedies[0]
    assert (best.name, best.location.line) == ("del raw", run.line_of("sample = raw"))
    assert "`del raw` after this statement" in best.advice
    assert best.saves_bytes / MIB == pytest.approx(100, rel=0.1)
    assert best.advice in run.process.stderr


def test_a_later_and_lower_top_is_kept(run):
    assert max(each.bytes for each in run.recording.events(RunnerUpTraced)) > 180 * MIB


def test_the_json_and_the_page_have_them(run, tmp_path):
    printed = cli("analyze", run.folder, "--format", "json", cwd=tmp_path).stdout
    best = json.loads(printed)["peak"]["remedies"][0]
    assert (best["basis"], best["changes"], best["is_enough"]) == ("computed", None, None)
    assert best["location"]["source"] == "sample = raw[:2].copy()"
    cli("report", run.folder, "-o", "page.html", cwd=tmp_path)
    assert best["advice"] in (tmp_path / "page.html").read_text()


def test_a_roll_up_keeps_each_stages_top_with_its_parts():
    def fields(event):
        return {"kind": event.kind, **attrs.asdict(event)}

    def traced(kind, n, running):
        size = 100 - abs(n - 50)
        return kind(time_s=n, device="host", bytes=size, sizes=((n, size),), running=running)

    events = [PartSeen(time_s=n, id=n, part=PeakPart()) for n in range(100)]
    events += [traced(RunnerUpTraced, n, n % 2) for n in range(100)] + [traced(PeakTraced, 70, 0)]
    kept = list(map(json.loads, roll_events(map(fields, events), 1)[0]))
    assert {50, 51} <= {e["sizes"][0][0] for e in kept if e["kind"] == RunnerUpTraced.kind}
    assert {50, 51, 70} <= {e["id"] for e in kept if e["kind"] == PartSeen.kind}
    assert len(kept) < 50
