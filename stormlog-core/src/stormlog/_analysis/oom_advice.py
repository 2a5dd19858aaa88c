"""The fix that fits each cause of an out-of-memory error."""

import re

from stormlog._analysis.advice import Advisor
from stormlog._analysis.oom_tool_advice import BESIDES, INSTEAD, UNLESS_ON
from stormlog._model.oom.calls import SERVERS
from stormlog._model.oom.figures import Figures

# Each is left out if one of the names beside it is among the job's settings.
_SMALLER = {
    "lower precision": ("low_precision",),
    "activation checkpointing": ("checkpointing", "not_training"),
    "offloading saved activations to the host": ("offloading", "not_training"),
    "sharding": ("sharding",),
}
_SMALLER_PROGRAM = {
    "rematerialised layers": ("checkpointing", "not_training"),
    "donated arguments": (),
    "arrays sharded over more devices": ("sharding",),
}
_FOR_LACK_OF_ROOM = ("live_tensors", "request_too_large", "unknown")
_PRIVATE_POOLS = (
    "Each captured graph keeps its memory: capture fewer or smaller ones, let them share one pool,"
    " or delete those that you no longer replay."
)
_GENERAL = {
    "kv_cache": "Allow shorter or fewer sequences, or give the server more of the device.",
    "on_chip_memory": (
        "Give the kernel smaller blocks or tiles, or work through the longest axis in chunks."
        " Freeing the device's main memory will not help."
    ),
    "pinned_memory": (
        "Pin less at once, or give the job more RAM. WSL and some containers allow far less to be"
        " pinned than there is RAM."
    ),
    "shared_memory": (
        "Enlarge /dev/shm (docker run --shm-size, or a Memory emptyDir in Kubernetes), or use fewer"
        " loader workers or less prefetching."
    ),
    "host_memory": (
        "Hold less on the host (smaller arrays and batches, fewer workers, data read on demand),"
        " or ask for more memory."
    ),
    "compiled_program": "Make the compiled function need less at once: {smaller_program}.",
    "request_too_large": (
        "Check the shapes on this line for an unintended broadcast, or compute it in chunks."
    ),
    "process_cap": "The device has room. Raise or remove the cap on this process.",
    "other_process": (
        "Stop the other processes (nvidia-smi or your vendor's tool lists them) or use another"
        " device. If they are this job's own ranks, give each its device before it first uses one."
    ),
    "outside_allocator": (
        "Look for what else in this process uses the device: a second framework, communication"
        " buffers, library workspaces, compiled graphs or an extension that allocates for itself."
    ),
    "fragmentation": (
        "Keep tensor sizes alike from step to step (pad or bucket them), and run the largest first."
    ),
    "live_tensors": "Emptying the cache will not help. Use {smaller}.",
    "unknown": "{check}Use {smaller}.",
}
_ONE_FOR_ALL = re.compile(r"(?:Use a smaller batch|Hold less on|Make the compiled function)[^.]*\.")


def advice_for(cause: str, figures: Figures, advisor: Advisor) -> str:
    kind_of_device = (figures.device or "").partition(":")[0]
    facts = {*figures.settings, *advisor.settings, kind_of_device}
    tools = dict.fromkeys((figures.server, figures.framework))
    if figures.at_startup:
        return _at_startup(cause, figures)
    instead = (INSTEAD[tool][cause] for tool in tools if cause in INSTEAD.get(tool, ()))
    if main := next(instead, None):
        options = UNLESS_ON.get(figures.server, {}).get(cause, {})
        besides = [text for setting, text in options.items() if setting not in facts]
    else:
        main = _general(cause, figures, facts)
        besides = [BESIDES[tool][cause] for tool in tools if cause in BESIDES.get(tool, ())]
    could_fit = (figures.requested_bytes or 0) <= (figures.capacity_bytes or 0)
    if figures.has_large_pools and could_fit and cause in _FOR_LACK_OF_ROOM:
        main = f"{_PRIVATE_POOLS} {main}"
    own = advisor.on(cause, figures.framework, facts)
    if not figures.server:
        engines = running_engines(advisor).values()
        own += [text for module in engines for text in advisor.on(cause, module)]
    # A setting is less work than a change to the program.
    return " ".join([*own, main] if cause == "fragmentation" else [main, *besides, *own])


def with_remedy(advice: str, remedy: str) -> str:
    """With a remedy that fits this job, in place of the sentence that lists what fits most."""
    return _ONE_FOR_ALL.sub(lambda _: remedy, advice, count=1)


def running_engines(advisor: Advisor) -> dict[str, str]:
    """Each server's module that the job has imported, which is when its advice gets stored."""
    modules = {name.partition(".")[0]: name for each in advisor.stored for name in each.packages}
    return {server: modules[server] for server in SERVERS if server in modules}


def _general(cause: str, figures: Figures, facts: set[str]) -> str:
    def one_of(first: str, remedies: dict[str, tuple[str, ...]]) -> str:
        *some, last = first, *(text for text, on in remedies.items() if facts.isdisjoint(on))
        return f"{', '.join(some)} or {last}" if some else last

    batch = "a smaller batch"
    if facts.isdisjoint(("accumulation", "not_training")):
        batch += " with gradient accumulation"
    is_alone = figures.other_processes_bytes == 0
    text = _GENERAL[cause].format(
        smaller=one_of(f"{batch}, shorter inputs", _SMALLER),
        smaller_program=one_of("a smaller batch or sequence", _SMALLER_PROGRAM),
        check="" if is_alone else "Check that nothing else is using the device. ",
    )
    requested, capacity = figures.requested_bytes, figures.capacity_bytes
    if cause == "request_too_large" and requested and (not capacity or requested > capacity):
        return f"No amount of freeing would make this fit. {text}"
    # A recording has the host's capacity, and has ruled this out.
    if figures.pinned and figures.may_be_pinned and not capacity:
        return f"{text} If the process had not used the GPU yet, check that the GPU is not full."
    return text


def _at_startup(cause: str, figures: Figures) -> str:
    share = 100 * (figures.free_bytes or 0) // (figures.capacity_bytes or 1) / 100
    lower = f"gpu_memory_utilization to {share:.2f} or less, if the model fits in that."
    if cause != "other_process":
        return f"Lower {lower}"
    stop = "Stop what else holds the device, such as an earlier server, or use another."
    return f"{stop} Or lower {lower}" if share else f"{stop} No gpu_memory_utilization would fit."
