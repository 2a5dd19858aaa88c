"""The peak on a GPU, from the history of PyTorch's real CUDA allocator."""

import textwrap
from collections import Counter

import pytest
import simulated_gpu
from tracing import HEADER, mib_by_line

from support import MIB

MODEL = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(256, 4096, device="cuda")
        self.down = nn.Linear(4096, 256, device="cuda")

    def forward(self, x):
        wide = self.up(x)
        bent = nn.functional.gelu(wide)
        return self.down(bent)

class Model(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(256, words, device="cuda")

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

def train(model, optimizer, rows):
    logits = model(torch.ones(rows, 256, device="cuda"))
    loss = nn.functional.cross_entropy(logits, torch.zeros(rows, dtype=torch.long, device="cuda"))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def run(cuda_job):
    return lambda source: cuda_job(HEADER + MODEL + textwrap.dedent(source))


def mib_by(peak, *names):
    sizes = Counter()
    for part in peak.parts:
        sizes[tuple(getattr(part, name) for name in names)] += part.bytes / MIB
    return {key: round(size) for key, size in sizes.items() if size > 50}


def test_a_peak_of_microseconds_in_one_late_step_is_exact(run):
    job = run("""
        with record():
            model = Model(65536)
            optimizer = torch.optim.AdamW(model.parameters())
            for rows in (64, 64, 64, 4096, 64):
                train(model, optimizer, rows)
            replayed(torch)
    """)
    peak = job.report.peak
    assert mib_by(peak, "role", "module", "operation") == {
        ("temporaries", None, "cross_entropy"): 2048,
        ("activations", None, "cross_entropy"): 1024,
        ("activations", "head", "linear"): 1024,
        ("activations", "blocks[*].up", "linear"): 256,
        ("activations", "blocks[*]", "gelu"): 256,
        ("optimizer state", None, "step"): 193,
        ("parameters", None, "empty"): 96,
    }
    assert mib_by_line(peak)["loss.backward"] == pytest.approx(2048, rel=0.02)
    assert (peak.step, peak.activity) == (4, "the backward pass")
    assert not any(part.sampled for part in peak.parts)
    assert job.notes == []
    chunked = next(each for each in peak.remedies if each.name == "a chunked loss")
    assert chunked.saves_bytes / MIB == pytest.approx(3.5 * 1024, rel=0.02)


def test_a_look_in_mid_pass_takes_nothing_of_an_activations_size_for_a_gradient(run):
    job = run("""
        with record():
            model = Model(65536)
            optimizer = torch.optim.AdamW(model.parameters())
            train(model, optimizer, 64)
            model.head.weight.register_hook(lambda _: replayed(torch))
            train(model, optimizer, 4096)
    """)
    sizes = mib_by(job.report.peak, "role")
    assert sizes["temporaries",] == pytest.approx(2048, abs=8)
    assert ("gradients",) not in sizes


def test_a_backward_pass_that_is_given_its_gradient_has_its_line_and_its_module(run):
    job = run("""
        with record():
            model = Model(16)
            for _ in range(2):
                out = model(torch.ones(4096, 256, device="cuda"))
                out.register_hook(lambda _: None)
                gradient = torch.ones_like(out)
                while not history()._backward_call:
                    model(torch.ones(8, 256, device="cuda")).backward(gradient[:8])
                out.backward(gradient)
            replayed(torch)
    """)
    made = [part for part in job.report.peak.parts if part.activity == "the backward pass"]
    assert ".backward(gradient" in made[0].location.source
    assert {(part.role, part.module) for part in made if part.bytes >= 64 * MIB} <= {
        ("temporaries", "blocks[*].down"),
        ("temporaries", "blocks[*]"),
    }
    assert made[0].bytes >= 64 * MIB


def test_a_refused_request_is_named_with_its_shortfall(run):
    job = run("""
        with record():
            model = Model(2**20)
            try:
                train(model, torch.optim.SGD(model.parameters()), 16384)
            except torch.OutOfMemoryError:
                replayed(torch)
                written('"request":[')
    """)
    peak = job.report.peak
    assert mib_by(peak, "module")["head",] == 64 * 1024
    assert (peak.request.bytes, peak.request.operation) == (64 * 1024 * MIB, "cross_entropy")
    free = simulated_gpu.TOTAL - simulated_gpu.RESERVE - simulated_gpu.CONTEXT - peak.bytes
    assert peak.short_by_bytes == pytest.approx(peak.request.bytes - free, abs=64 * MIB)


def test_it_rests_in_a_quick_loop_and_is_back_for_a_higher_peak(run):
    job = run("""
        def has_entries():
            return bool(torch.cuda.memory._snapshot()["device_traces"][0][2:])

        with record():
            while history()._is_on or history()._switch._flags:
                for _ in range(1000):
                    take(1)
            print(has_entries())

            def rise():
                spike = take(500).numel()
                for _ in range(100):
                    take(1)

            def is_back():
                # On a busy machine, the time that it stays on may pass between two samples.
                if history()._devices[0].attempts:
                    history()._high_s = time.monotonic()
                return rise() or history()._devices[0].stored_bytes >= 500 * MIB

            until(is_back)
        print(has_entries())
    """)
    assert job.output == "False\nFalse\n"
    assert [call.source for call in job.report.peak.details[0].stack[-2:-1]] == [
        "spike = take(500).numel()"
    ]


RESTING = """
        def rest():
            history()._around_highs.charge(1000)
            while history()._is_on or history()._switch._flags:
                for _ in range(1000):
                    take(1)
            history()._always.charge(1000)
            await_samples()
            until(lambda: not (history()._is_on or history()._switch._flags))
"""


def test_a_peak_that_it_rested_through_gets_no_other_moments_line(run):
    job = run(f"""{RESTING}
        with record():
            early = take(300).numel()
            replayed(torch)
            rest()
            take(9000)
    """)
    peak = job.report.peak
    assert (peak.bytes, peak.location, peak.step) == (9000 * MIB, None, None)
    assert mib_by_line(peak) == {}


def test_a_failure_that_it_rested_through_has_its_holders(run):
    job = run(f"""{RESTING}
        import sys
        try:
            with record():
                rest()
                sys.modules[type(history()).__module__]._FAILED_WAIT_S = 60
                kept = []
                while True:
                    kept.append(take(8192))
        except torch.OutOfMemoryError:
            pass
    """)
    assert mib_by(job.report.peak, "holder", "location") == {("kept", None): 9 * 8192}
    assert job.report.peak.request.bytes == 8192 * MIB


def test_the_jobs_own_history_has_only_its_own_entries_and_still_explains_the_peak(run):
    job = run("""
        memory = torch.cuda.memory
        with record():
            kept = take(100)
            print(torch._C._cuda_isHistoryEnabled())
            memory._record_memory_history(stacks="python", max_entries=1000)
            with torch.profiler.record_function("labelled"):
                take(700)
            replayed(torch)
            snapshot = memory._snapshot()
            entries = snapshot["device_traces"][0]
            print([each["size"] // MIB for each in entries if each["action"] == "alloc"])
            print({note["name"] for note in snapshot["external_annotations"]})
        print(torch._C._cuda_isHistoryEnabled())
    """)
    assert job.output == "False\n[700]\n{'labelled'}\nTrue\n"
    assert mib_by_line(job.report.peak) == {"return torch.empty": 800}


def test_pytorchs_profiler_sees_each_allocation_beside_the_history(run):
    job = run("""
        only = [torch.profiler.ProfilerActivity.CPU]
        options = dict.fromkeys(["profile_memory", "with_stack", "acc_events"], True)
        with record():
            tracer = active[-1].tracer
            until(lambda: tracer._ended)
            with torch.profiler.profile(activities=only, **options) as p:
                pages = [traced(b"x" * 2**25) for _ in range(3)]
                kept = take(100)
                take(700)
                replayed(torch)
        print([e.device_memory_usage // MIB for e in p.events() if e.name == "aten::empty"])
        # It follows every thread, and begins with the calls that each is in.
        p.export_chrome_trace("trace.json")
        print(open("trace.json").read().count("trace/pacing.py") < 3)
    """)
    assert job.output == "[100, 700]\nTrue\n"
    assert mib_by_line(job.report.peak) == {"return torch.empty": 800}


def test_with_no_copy_of_the_process_the_history_is_read_in_the_job(run):
    job = run("""
        import stormlog._frozen.frozen as frozen
        frozen.copy_process.CLONE_CALLS = {}
        with record():
            take(700)
            replayed(torch)
    """)
    assert mib_by_line(job.report.peak) == {"return torch.empty": 700}
