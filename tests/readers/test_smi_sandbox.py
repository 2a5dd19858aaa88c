"""nvidia-smi under gVisor, which lists every process as the container's first."""

import pytest
from readers.test_smi_tables import holders, peaks, table

import stormlog


def report_of(folder, *processes):
    (folder / "log").write_text(table((9000,), processes=processes))
    return stormlog.analyze(folder / "log")


@pytest.mark.parametrize(
    "processes",
    [[(0, 1, "/bin/dumb-init", 8900)], [(0, 1, "python", 8900)] * 2],
    ids=["a program that uses no GPU", "listed twice"],
)
def test_nothing_is_credited_to_a_process_1_that_stands_for_all(tmp_path, processes):
    report = report_of(tmp_path, *processes)
    assert (peaks(report), holders(report)) == ([("nvml:0", 9000)], [])
    assert any("gVisor" in note for note in report.notes)


def test_a_job_that_is_its_containers_first_process_is_named(tmp_path):
    assert holders(report_of(tmp_path, (0, 1, "python", 8900))) == [("nvml:0", 1, "python", 8900)]
