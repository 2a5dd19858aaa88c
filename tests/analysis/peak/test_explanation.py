"""From traces, censuses and programs to the parts of a peak, on made-up recordings."""

import attrs
import pytest

import stormlog
from stormlog._model.observations import Census, DeviceContents
from stormlog._model.peak import PartSeen, PeakTraced, origin_key
from stormlog._storage.retention.rollup import roll_events
from stormlog.plugin import Location, PeakPart, Scratch, Series
from stormlog.testing import RecordingBuilder
from support import MIB

FORWARD, BACKWARD = "the forward pass", "the backward pass"
BASELINE = PeakPart(role="baseline")


def at(line, mib=0, **fields):
    fields = {"role": "temporaries", "sampled": True} | fields
    return PeakPart(bytes=mib * MIB, location=Location(file="train.py", line=line), **fields)


class Job:
    def __init__(self, folder):
        self._builder, self._ids, self._level = RecordingBuilder(folder / "recording"), {}, 0

    def _id(self, part):
        part = attrs.evolve(part, bytes=0)
        if part not in self._ids:
            self._ids[part] = len(self._ids) + 1
            self._builder.event(PartSeen(id=self._ids[part], part=part))
        return self._ids[part]

    def high(self, time_s, *parts, **fields):
        """The last part's line is running."""
        self._level = sum(part.bytes for part in parts)
        self._builder.samples(Series("rss_bytes"), [self._level], start_s=time_s)
        sizes = tuple((self._id(part), part.bytes) for part in parts)
        fields |= {"device": "host", "bytes": self._level, "running": sizes[-1][0]}
        return self.event(PeakTraced(time_s=time_s, sizes=sizes, **fields))

    def census(self, time_s, *parts, shapes=None):
        roles = {part.role: part.bytes for part in parts}
        keys = tuple(map(origin_key, parts))
        contents = DeviceContents(
            device="host",
            used_bytes=self._level,
            roles=roles,
            holders=(),
            parts=parts,
            traced_as=keys,
        )
        return self.event(Census(time_s=time_s, devices=(contents,), shapes=shapes or {}))

    def event(self, event):
        self._builder.event(event)
        return self

    def mark(self, time_s, mib):
        self._builder.samples(Series("rss_peak_bytes", kind="peak"), [mib * MIB], start_s=time_s)
        return self

    def peak(self):
        report = stormlog.analyze(self._builder.finish())
        assert sum(part.bytes for part in report.peak.parts) == report.peak_bytes
        return report.peak

    def told(self, *fields):
        return {
            (part.location and part.location.line, *(getattr(part, name) for name in fields)): mib
            for part in self.peak().parts
            if (mib := round(part.bytes / MIB))
        }


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_spike_that_no_sample_saw_gets_no_line(job):
    job.high(1, attrs.evolve(BASELINE, bytes=50 * MIB), at(3, 50)).mark(2, 900)
    assert job.told("role") == {
        (None, "unexplained"): 800,
        (None, "baseline"): 50,
        (3, "temporaries"): 50,
    }


def test_what_was_freed_before_a_spike_is_no_part_of_it_though_a_sample_saw_that(job):
    job.high(1, attrs.evolve(BASELINE, bytes=50 * MIB), at(3, 200), step=1)
    job._builder.samples(Series("rss_bytes"), [50 * MIB, 900 * MIB], start_s=2)
    assert job.mark(2.1, 900).told("role") == {(None, "unexplained"): 850, (None, "baseline"): 50}


def test_a_census_stands_in_for_a_trace_that_came_too_early(job):
    job.high(1, at(3, 50)).mark(2, 400)
    job.census(2, PeakPart(bytes=350 * MIB, role="other arrays", holder="model"), at(3, 50))
    assert job.told("holder") == {(None, "model"): 350, (3, None): 50}


def test_data_gets_the_holder_that_it_reaches_after_the_peak(job):
    job.high(1, at(3, 400)).census(1, at(3, 390)).census(
        3, at(3, 400, role="objects", holder="rows")
    )
    assert job.told("role", "holder") == {(3, "objects", "rows"): 400}


def test_gradients_are_no_larger_than_the_model(job):
    weights, backward = at(2, 100, role="parameters"), at(5, 300, activity=BACKWARD)
    job.high(1, weights, at(4, 80, activity=FORWARD), backward)
    job.census(1, weights, at(5, 100, activity=BACKWARD, role="gradients"))
    assert job.told("role") == {
        (5, "temporaries"): 200,
        (5, "gradients"): 100,
        (2, "parameters"): 100,
        (4, "activations"): 80,
    }


def test_freed_memory_is_told_apart_and_keeps_its_line(job):
    job.high(1, at(2, 100, role="parameters"), at(4, 60), at(5, 300), freed_bytes=100 * MIB)
    assert job.told("role") == {
        (5, "temporaries"): 260,
        (2, "parameters"): 100,
        (4, "native"): 60,
        (5, "native"): 40,
    }


def test_the_backward_pass_has_no_holder_from_a_call_that_has_returned(job):
    train, loss_of = (Location(file="train.py", line=1, function=f) for f in ("train", "loss_of"))
    saved = [at(line, 200, activity=FORWARD, stack=(train, loss_of)) for line in (3, 4)]
    names = "states in Net.loss_of()", "losses in total_loss_of()"
    job.high(1, *saved)
    job.census(1, *(attrs.evolve(p, holder=n, stack=()) for p, n in zip(saved, names, strict=True)))
    job.high(2, *saved, at(5, 100, activity=BACKWARD, stack=(train,)))
    assert job.told("holder") == {(3, None): 200, (4, names[1]): 200, (5, None): 100}


@pytest.mark.parametrize(
    ("seconds", "in_blocks", "piece_mib", "is_leak"),
    [(20, 0.9, 100, False), (20, 0.5, 100, True), (60, 0.9, 100, True), (20, 0.9, 5, True)],
)
def test_filling_a_few_arrays_for_a_short_while_is_no_leak(
    tmp_path, seconds, in_blocks, piece_mib, is_leak
):
    builder = RecordingBuilder(tmp_path / "recording")
    levels = [(100 + 5 * tenth) * MIB for tenth in range(10 * seconds)]
    builder.samples(Series("anonymous_bytes"), levels)
    piece = piece_mib * MIB
    builder.samples(Series("writable_bytes"), [(level // piece + 1) * piece for level in levels])
    blocks = int(in_blocks * (levels[-1] - levels[0]))
    moment = {"time_s": seconds - 0.1, "device": "host", "bytes": levels[-1], "sizes": ()}
    builder.event(PeakTraced(largest_blocks_bytes=blocks, **moment))
    kinds = [finding.kind for finding in stormlog.analyze(builder.finish()).findings]
    assert ("leak" in kinds) == is_leak


def program(*parts, line=9):
    return Scratch(devices=("host",), parts=parts, is_program=True, call=at(line))


def test_a_program_takes_what_native_threads_touched_and_nothing_else(job):
    job.event(program(at(20, 290), at(21, 100))).event(program(at(30, 40)))
    job.high(1, at(3, 400), at(10, 400, by_native_threads=True))
    assert job.told() == {(3,): 400, (20,): 290, (21,): 100, (10,): 10}


def test_a_program_is_not_named_without_evidence_that_it_ran(job):
    job.event(program(at(20, 40))).high(1, at(10, 400, by_native_threads=True))
    assert job.told() == {(10,): 400}


def test_a_buffer_takes_no_more_than_it_can_hold_nor_than_was_measured(job):
    possible = (at(2, 100, holder="prefetch"),), (at(1, 10**6, holder="shuffle"),)
    job.event(Scratch(devices=("host",), possible=possible, call=at(9))).high(
        1, at(3, 70), at(9, 500)
    )
    assert job.told("holder") == {(1, "shuffle"): 400, (2, "prefetch"): 100, (3, None): 70}


def test_a_pipeline_takes_nothing_that_rose_at_another_line(job):
    cache = Scratch(devices=("host",), possible=((at(1, 10**6, holder="cache"),),), call=at(9))
    assert job.event(cache).high(99, at(90, 500, by_native_threads=True)).told() == {(90,): 500}


def test_why_then_names_the_input_that_was_larger(job):
    job.high(1, at(3, 100), step=1).census(1, shapes={"ids": (8, 100), "table": (50, 50)})
    job.high(9, at(3, 400), step=40).census(9, shapes={"ids": (8, 900), "table": (50, 50)})
    job.high(11, at(3, 900), step=40)
    assert job.peak().why == (
        "ids had the shape [8, 900], against [8, 100] at another time."
        " Before that, the job's peak was about 100.0 MiB."
    )


def test_why_then_compares_an_evaluation_with_training_and_not_with_an_earlier_one(job):
    job.high(1, at(3, 100), step=1)
    for time_s, mib in (5, 500), (9, 505):
        job.high(time_s, at(7, mib, activity="an evaluation"), step=10 * time_s)
    assert job.peak().why.startswith(
        "It came in an evaluation. Before that, the job's peak was about 100.0"
    )


def test_a_first_climb_has_no_occasion(job):
    for index in range(1, 9):
        job.high(index / 2, at(3, 100 * index)).census(index / 2, shapes={"x": (index, 100)})
    assert job.peak().why is None


def test_a_roll_up_keeps_the_highest_trace_and_its_parts():
    events = []
    for n in range(1, 200):
        level = 10**6 if n == 77 else n
        events += [
            {"kind": "part", "time_s": n, "id": n, "part": {"holder": "x" * 200}},
            {
                "kind": "peak_traced",
                "time_s": n,
                "device": "host",
                "bytes": level,
                "sizes": [[n, level]],
            },
        ]
    kept, dropped = roll_events(events, room_bytes=2000)
    assert dropped["part"] > 150 < dropped["peak_traced"]
    assert sum(b'"id":77' in line or b"[[77," in line for line in kept) == 2
