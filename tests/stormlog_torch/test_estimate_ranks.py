"""Estimates of distributed jobs, each made in this one process."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from stormlog import StormlogError
from stormlog.torch import estimate

WIDTH, LAYERS = 1024, 4
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


def network():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def train(model, device):
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(2):
        model(torch.randn(2, WIDTH, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def in_weights(result, category):
    return round(result.categories[category] / WEIGHTS, 2)


@pytest.fixture(autouse=True)
def _two_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    hook = sys.excepthook
    yield
    assert not dist.is_initialized()
    assert sys.excepthook is hook


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("cuda", "nccl")])
@pytest.mark.parametrize(("shares", "copies"), [(False, 2), (True, 1)])
def test_ddp_keeps_the_gradients_twice_unless_they_are_views(device, backend, shares, copies):
    def job():
        init_process_group(backend)
        ids = [0] if device == "cuda" else None
        model = DistributedDataParallel(network().to(device), ids, gradient_as_bucket_view=shares)
        # With ids, DDP moves the batch.
        train(model, "cpu")

    result = estimate(job)
    assert result.backend.endswith("as rank 0 of 2")
    assert (result.reserved_bytes is None) == (device == "cpu")
    assert in_weights(result, "parameters") == 1
    assert in_weights(result, "gradients") == copies
    assert any("NCCL" in note for note in result.notes)


def test_gradients_are_no_views_of_the_buckets_under_no_sync():
    def job(syncs):
        init_process_group("gloo")
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True, init_sync=False)
        model(torch.randn(2, WIDTH)).sum().backward()
        model.zero_grad()
        model.require_backward_grad_sync = syncs
        model(torch.randn(2, WIDTH)).sum().backward()

    peaks = [estimate(lambda s=syncs: job(s)).peak_bytes / WEIGHTS for syncs in (True, False)]
    assert peaks == pytest.approx([2 + 1 / LAYERS, 3], abs=0.01)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fsdp_keeps_a_shard_of_the_state_and_gathers_a_layer_at_a_time(device):
    def job():
        dist.init_process_group("cpu:gloo,cuda:nccl", rank=3, world_size=8)
        mesh, policy = init_device_mesh(device, (8,)), MixedPrecisionPolicy(torch.bfloat16)
        with torch.device("meta"):
            model = network()
        for part in (*model, model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
        model.to_empty(device=device)
        for layer in model:
            layer.reset_parameters()
        train(model, device)

    result = estimate(job)
    assert result.backend.endswith("as rank 3 of 8")
    assert in_weights(result, "optimizer state") == 2 / 8
    assert in_weights(result, "activations") == 0
    # The shards, and at most one gathered layer in bfloat16.
    assert 0.12 <= in_weights(result, "parameters") <= 1 / 8 + 1 / LAYERS / 2
    assert WEIGHTS / 2 < result.peak_bytes < WEIGHTS


def test_collectives_give_every_rank_the_same_values_and_open_no_port():
    seen = {}

    def job(port):
        dist.init_process_group(
            "nccl", f"tcp://127.0.0.1:{port}", world_size=3, rank=0, device_id=0
        )
        seen["objects"] = [None] * 3
        dist.all_gather_object(seen["objects"], {"loss": 1})
        sizes = torch.zeros(3, dtype=torch.long, device="cuda")
        dist.all_gather_into_tensor(sizes, torch.tensor([7], device="cuda"))
        dist.all_reduce(sizes, dist.ReduceOp.MAX, dist.new_group([0, 1]), async_op=True).wait()
        seen["sizes"] = sizes.tolist()
        dist.barrier(device_ids=[0])
        dist.destroy_process_group()

    # A real store could not listen on a port that is taken.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        estimate(lambda: job(taken.getsockname()[1]))
    assert seen == {"objects": [{"loss": 1}] * 3, "sizes": [7, 7, 7]}


def test_the_other_ranks_are_not_started(tmp_path):
    ranks = []

    def worker(rank):
        ranks.append(rank)
        train(network(), "cpu")

    def job():
        command = [sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"]
        subprocess.run(command, env=os.environ | {"LOCAL_RANK": "1"}, check=True)
        torch.multiprocessing.spawn(worker, nprocs=4)

    assert estimate(job).backend.endswith("as rank 0 of 4")
    assert ranks == [0]
    assert not (tmp_path / "ran").exists()


def test_a_real_group_outlives_an_estimate_made_within_it(monkeypatch):
    def job():
        train(DistributedDataParallel(network(), process_group=dist.new_group()), "cpu")
        dist.all_reduce(torch.ones(2**20))
        dist.destroy_process_group()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    hook = sys.excepthook
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert in_weights(estimate(job), "gradients") == 2
        dist.all_reduce(one := torch.ones(1))
        assert (one.item(), dist.get_backend(), dist.get_pg_count()) == (1, "gloo", 1)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def test_what_cannot_be_modelled_is_refused(monkeypatch):
    def job():
        init_process_group("gloo")
        FullyShardedDataParallel(network())

    with pytest.raises(StormlogError, match="FullyShardedDataParallel is not modelled"):
        estimate(job)
    monkeypatch.delenv("WORLD_SIZE")
    with pytest.raises(StormlogError, match="--ranks N"):
        estimate(job)
