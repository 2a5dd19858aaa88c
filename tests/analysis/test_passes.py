"""Growth within one pass or step is working memory, and only growth across them is a leak."""

import gc
import queue
import sys
import threading
import weakref

import numpy as np
import pytest

import stormlog
from stormlog._plugins.discovery import discover
from stormlog._sampling.passes import Passes, is_pass
from stormlog.plugin import Collector, Series
from stormlog.testing import RecordingBuilder
from support import MIB, run_job

GIB = 1024 * MIB


class Activation:
    pass


class Job:
    """A thread that goes from one wait inside `forward` to the next, when it is told to."""

    def __init__(self, layers):
        self.orders, self.waiting = queue.Queue(), queue.Queue()
        self.thread = threading.Thread(target=self.loop, args=(layers,), daemon=True)
        self.thread.start()
        self.activation = self.waiting.get()

    def loop(self, layers):
        while self.forward(layers):
            pass

    def forward(self, layers):
        if layers > 1:
            return all(self.forward(1) for _ in range(layers))
        activation = Activation()
        self.waiting.put(weakref.ref(activation))
        return self.orders.get()

    def ages(self, count, steps=lambda second: 0):
        passes, ages = Passes(), []
        for second in range(1, count + 1):
            ages.append(passes.age_s(second, second * GIB, steps(second)))
            earlier = self.activation
            self.orders.put(True)
            self.activation = self.waiting.get()
            assert earlier() is None
        self.orders.put(False)
        self.thread.join()
        return ages


def test_calls_that_follow_each_other_at_one_address_are_told_apart():
    assert Job(layers=1).ages(5) == [0] * 5
    assert gc.isenabled()


def test_a_pass_lasts_as_long_as_the_outermost_call():
    assert Job(layers=3).ages(7) == [0, 1, 2, 0, 1, 2, 0]


def test_a_training_loop_inside_forward_is_not_one_pass():
    assert Job(layers=99).ages(5, steps=lambda second: (second + 1) // 2) == [0, 1, 0, 1, 0]


def test_a_debugger_keeps_its_frames_and_the_collector_stays_off():
    def forward():
        sys._getframe().f_trace = print
        Passes().age_s(0, GIB, 0)
        return sys._getframe().f_trace

    gc.disable()
    try:
        assert forward() is print
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("file", "source", "expected"),
    [
        ("job.py", "def train_step(batch): pass", True),
        ("job.py", "def validate(batches): pass", False),
        ("job.py", "def generate(prompt, max_new_tokens): pass", True),
        ("job.py", "def generate(prompts, max_new_tokens): model.generate()", False),
        ("job.py", "def generate(count): pass", False),
        ("torch/job.py", "def step(): pass", False),
        ("site-packages/torch/optim/adam.py", "def step(): pass", True),
        ("site-packages/transformers/generation/utils.py", "def generate(): pass", True),
        ("site-packages/keras/src/layers/layer.py", "def __call__(): pass", True),
        ("site-packages/jax/_src/pjit.py", "def cache_miss(): pass", True),
        ("site-packages/uvicorn/server.py", "def __call__(): pass", False),
    ],
)
def test_which_functions_are_one_pass(file, source, expected):
    collectors = [c for p in discover() for c in p.gather("stormlog_collectors", Collector)]
    patterns = [pattern for each in collectors for pattern in each.pass_functions]
    assert is_pass(compile(source, file, "exec").co_consts[0], patterns) is expected


T = np.linspace(0, 1, 600)


def leaks(tmp_path, added_gib, *, passes=(), steps=(), **ending):
    """Of a minute's run. `passes` are spans and `steps` are moments, as shares of it."""
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), map(int, GIB + GIB * added_gib), interval_s=0.1)
    if passes:
        ages = sum(60 * (T - start) * (start <= T) * (end > T) for start, end in passes)
        builder.samples(Series("pass_seconds", unit="seconds"), ages.tolist(), interval_s=0.1)
    if len(steps):
        counts = np.searchsorted(steps, T).tolist()
        builder.samples(Series("steps", unit="count", kind="counter"), counts, interval_s=0.1)
    return [f for f in stormlog.analyze(builder.finish(**ending)).findings if f.kind == "leak"]


@pytest.mark.parametrize(("count", "found"), [(0, 1), (1, 0), (2, 0), (12, 1)])
@pytest.mark.parametrize("ending", [{}, {"signal": 9}], ids=["completed", "killed"])
def test_a_climb_is_a_leak_only_across_many_passes(tmp_path, count, found, ending):
    passes = [(1.001 * n / count, 1.001 * (n + 1) / count) for n in range(count)]
    assert len(leaks(tmp_path, T, passes=passes, **ending)) == found


def test_a_leak_after_a_slow_first_pass_is_found(tmp_path):
    (leak,) = leaks(tmp_path, T + 20 * T * (T < 0.3), passes=[(0, 0.3)])
    assert leak.evidence["bytes_per_s"] == pytest.approx(GIB / 60, rel=0.2)


EARLY, LATE = np.arange(0, 0.5, 0.01), np.arange(0.9, 1, 0.01)
CLIMB = 2 * np.clip(T - 0.5, 0, None)


@pytest.mark.parametrize(
    ("memory", "steps", "ending", "found"),
    [
        pytest.param(CLIMB * (T < 0.9), [*EARLY, *LATE], {}, 0, id="one long step"),
        pytest.param(CLIMB, [0.05, 0.5], {"signal": 9}, 0, id="killed in a usual step"),
        pytest.param(CLIMB, EARLY, {"signal": 9}, 1, id="killed long after the last step"),
        pytest.param(T, [0.5, 0.99], {}, 1, id="two steps that keep it"),
    ],
)
def test_counted_steps_tell_working_memory_from_a_leak(tmp_path, memory, steps, ending, found):
    assert len(leaks(tmp_path, memory, steps=steps, **ending)) == found


def test_a_job_killed_in_its_first_pass_gets_no_forecast_and_no_leak(tmp_path):
    source = """
        import os, resource, signal, time

        def forward(layers):
            saved = []
            for _ in range(layers):
                saved.append(b"x" * 2**20)
                time.sleep(0.03)
            os.kill(os.getpid(), signal.SIGKILL)

        resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30,) * 2)
        forward(270)
    """
    run = run_job(tmp_path, source, exit_code=137)
    assert run.report["status"] == "killed"
    assert [finding for finding in run.report["findings"] if finding["kind"] == "leak"] == []
    assert "at this rate" not in run.process.stderr


@pytest.mark.parametrize(("kept_mib", "kinds"), [(0, []), (2500, ["leak"])])
def test_a_slow_start_and_four_steps_are_a_leak_only_if_the_steps_keep_memory(
    tmp_path, kept_mib, kinds
):
    step = [12000, 18000, 22000, 24000, 19000, 15000, 12500, 21000, 26000, 17000, 14500, 14500]
    start = [*np.linspace(300, 3600, 15), *np.linspace(3600, 12000, 50)]
    levels = [*start, *(level + n * kept_mib for n in range(3) for level in step), 3600]
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("allocated_bytes", "cuda:0"), [level * MIB for level in levels])
    steps = Series("steps", unit="steps", kind="counter")
    builder.samples(steps, [1, 2, 3, 4], start_s=6.45, interval_s=1.2)
    assert [each.kind for each in stormlog.analyze(builder.finish()).findings] == kinds
