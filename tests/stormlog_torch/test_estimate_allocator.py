"""The model of the caching allocator, held against PyTorch's own on the simulated GPU."""

import pytest
import torch

from stormlog.torch import estimate
from stormlog.torch._estimate.allocator_settings import settings_now

RANDOM_REQUESTS = """
import ctypes, random
from stormlog.torch._estimate.allocator import Allocator, Full
from stormlog.torch._estimate.allocator_settings import settings_now

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {settings!r}
torch._C._accelerator_setAllocatorSettings({settings!r})
with record():
    take(1)
streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
failures, driver = 0, ctypes.CDLL("libcuda.so.1")
for seed, capacity in enumerate([60_000 * MIB, 701 * MIB, 301 * MIB]):
    torch.cuda.empty_cache()
    surplus = ctypes.c_uint64(torch.cuda.mem_get_info()[0] - capacity)
    assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), surplus) == 0
    model, live, dice = Allocator(settings_now(), capacity), [], random.Random(seed)
    for turn in range(1000):
        if dice.random() < 0.005:
            torch.cuda.empty_cache()
            model.empty_cache()
        elif dice.random() < len(live) / 120:
            model.free(live.pop(dice.randrange(len(live)))[1])
        else:
            edge = dice.choice([1, 2, 10, 19, 20, 64]) * MIB + dice.choice([-512, 0, 1])
            size = edge if dice.random() < 0.2 else int(2 ** dice.uniform(6, 27))
            stream = streams[dice.random() < 0.2]
            tensor = span = None
            try:
                with torch.cuda.stream(stream):
                    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                failures += 1
            try:
                span = model.allocate(size, stream)
            except Full:
                pass
            assert (tensor is None) == (span is None), (seed, turn)
            if span:
                live.append((tensor, span))
            del tensor
        stats = torch.cuda.memory_stats_as_nested_dict()
        real = [stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes")]
        assert real == [model.reserved_bytes, sum(span.size for _, span in live)], (seed, turn)
    live.clear()
assert failures
"""

TRAINING = """
import gc, stormlog.torch
from torch import nn
from torch.nn import functional

def train(batch_size, dtype, empties):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    with torch.device("cuda"):
        model = nn.Sequential(nn.Embedding(3000, 256), layer.cuda(), nn.Linear(256, 3000))
    optimizer = torch.optim.AdamW(model.parameters())
    for length in (192, 256):
        tokens = torch.randint(3000, (batch_size, length)).cuda()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if empties:
            torch.cuda.empty_cache()

def measured(job, limit_bytes):
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        job()
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_reserved()

with record():
    take(1)
for arguments in [(24, None, False), (40, torch.bfloat16, False), (32, torch.half, True)]:
    job = functools.partial(train, *arguments)
    estimate = stormlog.torch.estimate(job)
    reserved, least = measured(job, 2**36), estimate.least_reserved_bytes
    assert abs(estimate.reserved_bytes / reserved - 1) < 0.01, (arguments, reserved, estimate)
    assert estimate.peak_bytes < least <= estimate.reserved_bytes
    assert measured(job, least + MIB) and not measured(job, 0.97 * least), arguments
"""


def test_a_training_job_reserves_what_was_estimated_and_needs_the_least(cuda_job):
    cuda_job(TRAINING)


def test_only_a_gpu_has_reserved_memory():
    def job(device):
        return estimate(lambda: torch.empty(3 * 2**20, dtype=torch.uint8, device=device))

    assert job("cpu").to_dict()["reserved_bytes"] is None
    assert "Reserved" not in repr(job("cpu"))
    assert (job("cuda").peak_bytes, job("cuda").reserved_bytes) == (3 * 2**20, 20 * 2**20)
    assert "Reserved by the allocator: 20.0 MiB" in repr(job("cuda"))


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "expandable_segments:True",
        "max_split_size_mb:32",
        "max_split_size_mb:40, max_non_split_rounding_mb:64, large_segment_size_mb:32",
        "roundup_power2_divisions:4",
        "roundup_power2_divisions:[4:1,8:2,32:8,>:4]",
    ],
)
def test_the_model_reserves_what_the_allocator_does_after_every_request(cuda_job, settings):
    cuda_job(RANDOM_REQUESTS.format(settings=settings))


def test_settings_that_are_not_modelled_are_named(monkeypatch):
    monkeypatch.setenv(
        "PYTORCH_CUDA_ALLOC_CONF",
        "backend:cudaMallocAsync,pinned_num_register_threads:4,max_split_size_mb:x,"
        "expandable_segments:True,nonsense",
    )
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:2:16:8")
    settings = settings_now()
    assert settings.not_modelled == ("backend:cudaMallocAsync", "max_split_size_mb:x", "nonsense")
    assert settings.expandable
    assert settings.cublas_bytes == 8320 * 1024
