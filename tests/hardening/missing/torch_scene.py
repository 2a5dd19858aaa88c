import torch
import torch._dynamo
from hardening.missing import counts_steps, held
from stormlog_torch.hardware import MIB, Accelerator
from torch.distributed.elastic.multiprocessing import api
from torch.testing._internal.distributed.fake_pg import FakeStore

from stormlog.plugin import Compilation, Joined, RankEnded
from stormlog.torch._steps import _install_hook

torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
gpu = Accelerator("cuda", ["5e1f"])
gpu.allocate(0, 100 * MIB)
gpu.stats[0]["allocation"]["all"]["allocated"] = 10**6
# Dynamo and the optimizers would use the stand-in too.
torch.cuda.is_available = lambda: False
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
