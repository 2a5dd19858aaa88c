"""`--max-increase`, and runs that are not comparable."""

import pytest
from analysis.diff.scenes import as_json, diff, run
from analysis.ranks.cluster import Host

import stormlog
from stormlog._model.events import Failure, Raised
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB

OOM = Failure(chain=(Raised(type="MemoryError", message=""),))


@pytest.fixture
def before(tmp_path):
    return run(tmp_path / "before", steps=100)


@pytest.mark.parametrize(
    ("mib", "limit", "code"),
    [
        (110, "10%", 0),
        (111, "10%", 1),
        (107, " 7 % ", 0),
        (101, "0.5%", 1),
        (100, "0", 0),
        (101, "0%", 1),
        (20, "0MiB", 0),
        (600, "500MiB", 0),
        (600, "500 MB", 1),
    ],
)
def test_it_exits_1_only_past_the_limit(before, tmp_path, mib, limit, code):
    result = as_json(before, run(tmp_path / "after", mib), "--max-increase", limit)
    assert (result.code, result.data["gate"]["result"]) == (code, ("passed", "failed")[code])
    assert result.data["comparable"]
    assert result.data["peak"]["change_bytes"] == (mib - 100) * MIB


def test_without_a_limit_nothing_fails(before, tmp_path):
    result = as_json(before, run(tmp_path / "after", 900, events=[OOM], exit_code=1))
    assert (result.code, result.data["gate"]) == (0, None)


@pytest.mark.parametrize("limit", ["10", "-5%", "ten", "", "%", "nan%", "5 parsecs", "1e3%"])
def test_a_bad_limit_is_refused(before, limit):
    result = diff(before, before, f"--max-increase={limit}")
    assert (result.code, result.out) == (2, "")
    assert f"{limit!r} is not a" in result.err


def test_a_bad_path_is_refused(before, tmp_path):
    result = diff(before, tmp_path / "absent")
    assert (result.code, result.out) == (2, "")
    assert "absent" in result.err
    assert "standard input" in diff("-", "-").err


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ({"events": [OOM], "exit_code": 1}, 1, "AFTER ran out of memory"),
        ({"signal": 9}, 1, "AFTER was killed"),
        ({"signal": 15}, 2, "AFTER was interrupted"),
        ({"exit_code": 3}, 2, "AFTER failed"),
    ],
)
def test_an_after_that_died_early_does_not_pass(before, tmp_path, ending, code, words):
    result = as_json(before, run(tmp_path / "after", 10, **ending), "--max-increase", "10%")
    assert (result.code, result.data["comparable"]) == (code, False)
    assert words in result.data["gate"]["reason"]


@pytest.mark.parametrize(("mib", "code"), [(50, 2), (200, 1)])
def test_an_unfinished_after_can_fail_but_not_pass(before, tmp_path, mib, code):
    RecordingBuilder(tmp_path / "after").samples(Series("rss_bytes"), [mib * MIB])
    assert diff(before, tmp_path / "after", "--max-increase", "10%").code == code


def test_an_unknown_peak_decides_nothing(before, tmp_path):
    (log := tmp_path / "train.log").write_text("epoch 1\nepoch 2\n")
    for pair, side in (((before, log), "AFTER"), ((log, before), "BEFORE")):
        result = as_json(*pair, "--max-increase", "1000%")
        assert (result.code, result.data["peak"]["change_bytes"]) == (2, None)
        assert f"The peak of {side} is unknown" in result.err


def test_a_job_that_fell_back_to_the_cpu_does_not_pass(before, tmp_path):
    result = as_json(run(tmp_path / "gpu", 4000, gpu="cuda:0"), before, "--max-increase", "10%")
    assert (result.code, result.data["peak"]["change_bytes"]) == (2, None)
    assert "the host's memory" in result.data["reasons"][0]


def test_a_peak_that_was_only_sampled_is_said_to_be(before, tmp_path):
    bytearray(64 * MIB)
    with stormlog.record(block := tmp_path / "block"):
        pass
    data = as_json(before, block).data
    assert data["peak"]["approximate"]
    assert data["notes"] == [
        "The peak of AFTER is its highest sample, so the true one may be higher."
    ]
    assert not as_json(before, before).data["peak"]["approximate"]


def test_a_killed_leak_is_comparable_with_its_repair(before, tmp_path):
    command = "/ci/7/bin/python3 /ci/7/train.py --leak"
    leaky = run(tmp_path / "leaky", 900, steps=7, signal=9, command=command)
    result = as_json(leaky, before, "--max-increase", "0%")
    assert (result.code, result.data["comparable"]) == (0, True)
    assert "BEFORE was killed" in result.data["notes"][0]
    assert [f["kind"] for f in result.data["findings"]["resolved"]] == ["killed"]


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"model": "H100"}, "The devices differ: A100 before, H100 after."),
        ({"steps": 10}, "BEFORE took 100 steps, and AFTER 10."),
        ({"steps": 1000}, "BEFORE took 100 steps, and AFTER 1,000."),
        ({"command": "python -m serve"}, "The programs differ: train.py before, serve after."),
    ],
)
def test_a_pass_of_unlike_runs_is_not_silent(tmp_path, changed, words):
    same = {"gpu": "cuda:0", "steps": 100}
    runs = run(tmp_path / "a", **same), run(tmp_path / "b", **same | changed)
    result = diff(*runs, "--max-increase", "10%")
    assert result.code == 0
    assert words in result.out
    assert result.out.endswith("But the runs are not comparable.\n")


def test_ranks_are_counted_and_none_may_be_missing(tmp_path):
    def job(name, present, of):
        host = Host(tmp_path / name, f"node-{name}")
        for rank in range(present):
            process = host.rank(rank, of, until_s=1)
            process.samples(Series("rss_bytes"), 100 * MIB, until_s=1).close()
        host.end(time_s=1)
        return tmp_path / name

    two, four, part = job("two", 2, 2), job("four", 4, 4), job("part", 2, 4)
    assert as_json(two, four).data["reasons"] == ["BEFORE had 2 ranks, and AFTER 4."]
    result = diff(four, part, "--max-increase", "10%")
    assert result.code == 2
    assert "AFTER lacks some of its ranks" in result.err
