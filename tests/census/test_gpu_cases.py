"""Whole jobs on the simulated GPU, from `stormlog run` to the report."""

import simulated_gpu

from support import run_job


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
