"""Phases are written some time after they end, and are still drawn where they were."""

import time

import stormlog
from stormlog._reports.spans import phase_spans


def test_phases_that_are_written_together_keep_their_order(tmp_path):
    names = ["first", "second", "third"]
    with stormlog.record(tmp_path / "r"):
        for name in names:
            with stormlog.phase(name):
                time.sleep(0.05)
    recording = stormlog.load(tmp_path / "r")
    spans = {span.runs.path[0]: span for span in phase_spans(recording, recording.processes[0])}
    first, second, third = map(spans.get, names)
    assert first.start_s < second.start_s < third.start_s
    assert first.end_s < second.end_s - 0.025 < third.end_s - 0.05
