"""Errors that do not say which memory ran out, from PyTorch's CUDA build on the simulated GPU."""

from support import run_job


def failure_of(folder, source, env):
    report = run_job(folder, source, env=env, exit_code=1).report
    assert report["status"] == "oom"
    (oom,) = (finding for finding in report["findings"] if finding["kind"] == "oom")
    return oom


def test_a_full_mig_instance_gets_a_cause_and_a_holder(tmp_path, simulated):
    source = """
        import torch
        kept = []
        while True:
            kept.append(torch.empty(2**31, device="cuda"))
    """
    oom = failure_of(tmp_path, source, simulated | {"FAKE_MIG": "1"})
    assert (oom["cause"], oom["device"], oom["holder"]) == ("live_tensors", "cuda:0", "kept")
    assert "MIG" in oom["why"]


def test_a_refusal_to_pin_is_the_hosts_even_beside_a_full_gpu(tmp_path, simulated):
    source = """
        import torch
        kept = torch.empty(78 * 2**28, device="cuda")
        staged = torch.empty(
            1000,
            pin_memory=True,
        )
    """
    oom = failure_of(tmp_path, source, simulated | {"FAKE_NO_PIN": "1"})
    assert (oom["cause"], oom["device"]) == ("pinned_memory", "host")
