import torch
import torch._dynamo
from hardening.missing import counts_steps, held
from torch.distributed.elastic.multiprocessing import api
from torch.testing._internal.distributed.fake_pg import FakeStore

from stormlog.plugin import Compilation, Joined, RankEnded
from stormlog.torch._steps import _install_hook
from support import MIB

torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())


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
        "steps": counts_steps(recording),
        "compilations": recording.events(Compilation),
        "rank": recording.events(Joined),
        "launcher": recording.events(RankEnded),
        "tensors": held(inventory, "plain_tensor"),
        "graphs": held(inventory, "graph_tip") >= MIB,
    }
