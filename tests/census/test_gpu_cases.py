"""Whole jobs on the simulated GPU, from `stormlog run` to the report."""

import pytest
import simulated_gpu

import stormlog
from stormlog._analysis.advice import Advisor
from support import run_job

GIB = 2**30


def test_a_checkpointed_job_that_fails_in_its_first_step(tmp_path, simulated):
    source = """
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        half = {"device": "cuda", "dtype": torch.bfloat16}
        layers = (nn.Linear(4096, 4096, bias=False, **half) for _ in range(128))
        blocks = nn.ModuleList(nn.Sequential(layer, nn.GELU()) for layer in layers)
        x = torch.ones(262144, 4096, **half)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
    """
    run = run_job(tmp_path, source, env=simulated, exit_code=1)
    gpu = run.report["at_peak"][0]["contents"]
    assert gpu["roles"]["parameters"] == 4 * GIB
    assert gpu["roles"]["activations"] == 74 * GIB
    assert gpu["used_bytes"] == pytest.approx(78 * GIB, rel=0.001)
    assert Advisor.of(stormlog.load(run.folder)).settings == {"checkpointing", "low_precision"}
    assert [f for f in run.report["findings"] if "checkpoint" in f["advice"]] == []


def test_a_validation_loop_that_keeps_its_graphs_before_pytorch_2_10(tmp_path):
    source = """
        import time
        from pathlib import Path

        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda()

        def has_found_the_line():
            events = (path.read_text() for path in Path("recording").glob("*/events-*"))
            return any("total += model" in text for text in events)

        def validate():
            total = 0
            for step in range(4000):
                total += model(torch.ones(512, 64, device="cuda")).mean()
                time.sleep(0.04)
                if step > 150 and step % 10 == 0 and has_found_the_line():
                    break

        validate()
    """
    run = run_job(tmp_path, source, env=simulated_gpu.environment(tmp_path, torch="2.9.1"))
    leak = run.report["findings"][0]
    assert (leak["kind"], leak["cause"]) == ("leak", "autograd_graph")
    assert (leak["device"], leak["holder"]) == ("cuda:0", "total in validate()")
    assert leak["location"]["source"].startswith("total += model")
