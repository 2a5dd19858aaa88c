from types import SimpleNamespace

import jax
from hardening.missing import held
from jax._src import distributed, xla_bridge

from stormlog.plugin import Compilation, Joined

jax.devices()
gpu = SimpleNamespace(device_kind="Stand-in", memory_stats=lambda: {"bytes_in_use": 2**20})
xla_bridge._backends["cuda"] = SimpleNamespace(local_devices=lambda: [gpu])
distributed.global_state.client, distributed.global_state.num_processes = SimpleNamespace(), 2
distributed.global_state.client.shutdown = lambda: None


def job():
    global plain_array
    doubled = jax.jit(lambda x: 2 * x)
    result, plain_array = (doubled(jax.numpy.ones(size)) for size in (2, 2**20))
    return result.tolist()


def features(recording, inventory, files):
    compilations = [c for c in recording.events(Compilation) if "lambda" in c.subject]
    return {
        "memory": recording.timelines(device="cuda:0"),
        "rank": recording.events(Joined),
        "compilations": compilations,
        "causes": any(c.cause == "shape" for c in compilations),
        "sizes": any(c.argument_bytes for c in compilations),
        "arrays": held(inventory, "plain_array"),
    }
