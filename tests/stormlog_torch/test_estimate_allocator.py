"""The model of the caching allocator, held against PyTorch's own on the simulated GPU."""

import pytest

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
