from types import SimpleNamespace

import torch
import torch._dynamo
from hardening.missing import counts_steps, held
from torch.distributed.elastic.multiprocessing import api
from torch.testing._internal.distributed.fake_pg import FakeStore

from stormlog.plugin import Compilation, Joined, RankEnded
from stormlog.torch._steps import _install_hook
from support import MIB

torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
# Only the names matter here, so a build for the CPU is given just enough of CUDA's.
_FIGURE = {"all": dict.fromkeys(("current", "peak", "allocated"), 100)}
_STATISTICS = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active", "allocation"), _FIGURE)
torch.version.cuda = "13.0"
torch.cuda.is_initialized = lambda: True
torch.cuda.is_available = lambda: False
torch.cuda.get_allocator_backend = lambda: "native"
torch.cuda.get_device_properties = lambda index: SimpleNamespace(
    name="GPU", uuid="5e1f", total_memory=MIB
)
torch._C._cuda_getDeviceCount = lambda: 1
torch._C._cuda_hasPrimaryContext = lambda index: True
torch._C._cuda_memoryStats = lambda index: _STATISTICS
torch._C._cuda_isHistoryEnabled = lambda: False
torch.cuda.memory._snapshot = lambda: {
    "segments": [{"device": 0, "address": 0, "total_size": MIB, "blocks": []}],
    "device_traces": [],
}


def job():
    global plain_tensor, graph_tip
    # So that the next recording installs its own.
    _install_hook.cache_clear()
    weight = torch.nn.Parameter(torch.ones(MIB // 4))
    plain_tensor, graph_tip = torch.ones(MIB), (weight * 2).sin().sum()
    torch.optim.SGD([weight]).step()
    torch._dynamo.reset()
    result = torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    api.logger.warning("Sending process %s closing signal %s", 5_000_000, "SIGTERM")
    return result.tolist()


def features(recording, inventory, files):
    return {
        "memory": recording.timelines(device="cuda:0"),
        "snapshot": files,
        "steps": counts_steps(recording),
        "compilations": recording.events(Compilation),
        "rank": recording.events(Joined),
        "launcher": recording.events(RankEnded),
        "tensors": held(inventory, "plain_tensor"),
        "graphs": held(inventory, "graph_tip") >= MIB,
    }
