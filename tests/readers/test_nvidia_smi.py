import json

import pytest

import stormlog
from support import MIB, cli

LOG = """\
timestamp, index, name, memory.total [MiB], memory.used [MiB], utilization.gpu [%]
2025/01/01 10:00:00.000, 0, NVIDIA L4, 8000 MiB, 1000 MiB, 5 %
2025/01/01 10:00:00.001, 1, NVIDIA L4, 8000 MiB, 200 MiB, 0 %
2025/01/01 10:00:01.000, 0, NVIDIA L4, 8000 MiB, 3000 MiB, 90 %
2025/01/01 10:00:01.001, 1, NVIDIA L4, 8000 MiB, [N/A], 0 %
2025/01/01 10:00:02.000, 0, NVIDIA L4, 8000 MiB, 2000 MiB, 50 %
2025/01/01 10:00:02.001, 1, NVIDIA L4, 8000 MiB, 500 MiB, 0 %
"""
HEADER, _, ROWS = LOG.partition("\n")
BARE = ROWS.replace(" MiB", "").replace(" %", "")
COLUMNS = "timestamp,index,name,memory.total,memory.used,utilization.gpu"


def peaks(report):
    return [(use.name, use.peak_bytes / MIB) for use in report.devices]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (LOG, None),
        (f"{HEADER}\n{BARE}", None),
        (ROWS, None),
        (BARE, COLUMNS),
        (LOG.replace("\n2025/01/01 10:00:01.000", f"\n{HEADER}\n2025/01/01 10:00:01.000"), None),
        (LOG.replace(", ", ";"), None),
        (f"GPU log\n\n{LOG}".replace("\n", "\r\n").encode("utf-16"), None),
    ],
    ids=["units", "nounits", "noheader", "named", "header again", "semicolons", "Windows"],
)
def test_each_gpu_gets_its_peak_and_capacity(read, content, columns):
    report = read(content, columns=columns)
    assert peaks(report) == [("nvml:0", 3000), ("nvml:1", 500)]
    assert {use.capacity_bytes for use in report.devices} == {8000 * MIB}
    assert (report.duration_s, report.file.figures, report.file.partial) == (
        2.001,
        {"rows": 6},
        False,
    )


def test_gpus_with_no_index_are_told_apart_by_their_times(read):
    rows = [
        f"2025/01/01 10:00:{second:02}.00{gpu}, 7, {1000 * (gpu + 1) + second}\n"
        for second in range(10)
        for gpu in range(3)
    ]
    assert peaks(read("".join(rows[1:]))) == [("nvml:2", 3009), ("nvml:1", 2009), ("nvml:0", 1009)]
    assert peaks(read("".join(rows[::3]))) == [("nvml:0", 1009)]


def test_use_is_worked_out_from_free_memory(read):
    assert peaks(read("memory.free, memory.total\n700, 1000\n400, 1000\n")) == [("nvml:0", 600)]


@pytest.mark.parametrize("content", [BARE, "300, 700\n400, 600\n", "5, 90\n7, 80\n"])
def test_ambiguous_columns_are_asked_for(read, content):
    with pytest.raises(stormlog.StormlogError, match=r"no header.*--columns "):
        read(content)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("memory.used", "names 1 column, but .* has 6"), ("a,b,c,d,e,f", "neither memory.used")],
)
def test_wrong_columns_are_refused(read, columns, message):
    with pytest.raises(stormlog.StormlogError, match=message):
        read(BARE, columns=columns)


def test_a_cut_row_makes_the_result_partial(read):
    report = read(LOG[:-12])
    assert peaks(report) == [("nvml:0", 3000), ("nvml:1", 200)]
    assert report.notes == ["This result is partial: 1 row cut short or damaged, first on line 7."]


@pytest.mark.parametrize(("step_mib", "kinds"), [(10, ["leak"]), (0, [])])
def test_steady_growth_is_reported(read, step_mib, kinds):
    rows = (f"{1_700_000_000 + 10 * n}, {2000 + step_mib * n + n % 2}\n" for n in range(300))
    report = read("timestamp, memory.used\n" + "".join(rows))
    assert [finding.kind for finding in report.findings] == kinds


def test_a_log_is_exported_from_standard_input(tmp_path):
    arguments = ("export", "-", "--columns", COLUMNS, "--to", "json", "-o", "out.json")
    assert cli(*arguments, cwd=tmp_path, input=BARE).returncode == 0
    first = json.loads((tmp_path / "out.json").read_text())["timelines"][0]
    assert (first["times_s"], first["values"]) == ([0, 1, 2], [1000 * MIB, 3000 * MIB, 2000 * MIB])
