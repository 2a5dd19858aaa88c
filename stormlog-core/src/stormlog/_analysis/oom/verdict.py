"""From the figures of a failure to its finding. docs/reference/findings.md has the rules."""

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._analysis.oom.arithmetic import cause_at_startup, cause_on_device
from stormlog._analysis.oom_advice import advice_for
from stormlog._base.text import size
from stormlog._model.oom.figures import Figures
from stormlog._model.records import HOST, Finding

# An allocator may refuse this much before it asks the device.
_EIB = 2**60
_NVML = (
    "PyTorch raises this assertion in place of its out-of-memory error where NVML will not answer,"
    " as under MIG or on a Jetson"
)
_USUALLY = "lack of memory is the usual reason for this message, but nothing here proves it"
_FIND_THE_KILL = "Look for an out-of-memory kill in dmesg or the scheduler's accounting."
# For each symptom: what it shows, and how to be sure. The advice for the likely cause follows.
_SYMPTOMS = {
    "nvml": (
        f"{_NVML}, but it has other causes too, such as a driver that NVML does not match",
        "The GPU, or its MIG instance, was probably full.",
        "unknown",
    ),
    "sigkill": (
        "a process was ended by SIGKILL, most often for lack of host RAM and not of GPU memory, but"
        " a scheduler or a user may have sent it too",
        _FIND_THE_KILL,
        "host_memory",
    ),
    "worker_killed": (
        _USUALLY,
        f"{_FIND_THE_KILL} After a bus error, check the size of /dev/shm.",
        None,
    ),
    "copy": (_USUALLY, "The GPU was probably full.", "unknown"),
}


def oom_title(figures: Figures) -> str:
    title = "Out of memory"
    if figures.is_suspected:
        return "Possibly out of memory"
    if figures.kv_cache:
        return "Out of memory for the key-value cache"
    if figures.on_chip:
        title = "Out of on-chip memory"
    elif figures.pinned:
        title = "Out of pinned memory on the host"
    elif figures.shared_memory:
        title = "Out of shared memory"
    elif figures.killed:
        title = "Killed for lack of memory"
    elif figures.device:
        title += f" on {figures.device}"
    if figures.requested_bytes:
        title += f": a request for {size(figures.requested_bytes)} failed"
    return title


def oom_finding(figures: Figures, advisor: Advisor) -> Finding:
    """The verdict as a finding, to which the caller adds the line and the process."""
    cause, why = cause_of(figures)
    sizes = {name: n for name, n in attrs.asdict(figures).items() if name.endswith("_bytes")}
    return Finding(
        kind="oom",
        severity="high" if figures.is_suspected else "critical",
        title=oom_title(figures),
        cause=cause,
        why=why,
        advice=_advice(cause, figures, advisor),
        device=figures.device,
        bytes=figures.allocated_bytes if figures.killed else figures.requested_bytes,
        evidence={**sizes, "framework": figures.framework, "settings": sorted(figures.settings)},
    )


def _advice(cause: str, figures: Figures, advisor: Advisor) -> str:
    if not (figures.is_suspected and figures.symptom in _SYMPTOMS):
        return advice_for(cause, figures, advisor)
    _, check, likely = _SYMPTOMS[figures.symptom]
    return f"{check} {advice_for(likely, figures, advisor)}" if likely else check


def cause_of(figures: Figures) -> tuple[str, str]:
    """The cause, and the arithmetic that shows it."""
    requested, capacity = figures.requested_bytes, figures.capacity_bytes
    if figures.is_suspected:
        return "unknown", _SYMPTOMS.get(figures.symptom or "", [_USUALLY])[0]
    if figures.kv_cache:
        return "kv_cache", _of_the_cache(figures)
    if figures.on_chip:
        needs = f"needs {size(requested)} of" if requested else "does not fit in"
        limit = f", and the limit is {size(capacity)}" if capacity else ""
        where = "the chip's own fast memory (a TPU's vmem or smem, or a GPU's shared memory)"
        return "on_chip_memory", f"one kernel's block {needs} {where}{limit}"
    if figures.pinned:
        return "pinned_memory", _of_pinned(figures)
    if figures.at_startup:
        return cause_at_startup(figures)
    if figures.shared_memory:
        return "shared_memory", "shared memory (/dev/shm) ran out, which has a limit of its own"
    if figures.compiled_program and figures.device != HOST:
        against = f", and the device has {size(capacity)}" if capacity else " in one piece"
        needs = f"needs {size(requested)}{against}" if requested else "does not fit"
        return "compiled_program", f"the compiler's plan for one compiled program {needs}"
    if requested and capacity and requested > capacity:
        whole = f"all {size(capacity)} of {figures.device or 'the device'}"
        return "request_too_large", f"{size(requested)} is more than {whole}"
    if figures.device == HOST:
        return "host_memory", _on_host(figures)
    if requested and requested >= _EIB:
        return "request_too_large", "1 EiB or more is beyond any device"
    cause, why = cause_on_device(figures)
    return cause, f"{why}; {_NVML}" if figures.symptom == "nvml" else why


def _of_the_cache(figures: Figures) -> str:
    if not figures.tokens:
        return "the server's cache has too little room for the sequences that it must hold"
    why = f"the longest sequence allowed has {figures.tokens:,} tokens"
    if figures.requested_bytes:
        why += f" and needs {size(figures.requested_bytes)} of cache"
    room = [] if figures.free_bytes is None else [size(figures.free_bytes)]
    room += [] if figures.cache_tokens is None else [f"{figures.cache_tokens:,} tokens"]
    return f"{why}, but the cache has room for {', or '.join(room) or 'less'}"


def _of_pinned(figures: Figures) -> str:
    amount = f"{size(figures.requested_bytes)} of" if figures.requested_bytes else "a request for"
    why = f"{amount} page-locked host memory was refused, which has a limit of its own"
    if figures.pinned_bytes is not None:
        why += f"; PyTorch's pinned allocator already held {size(figures.pinned_bytes)}"
    return why


def _on_host(figures: Figures) -> str:
    used, requested = figures.allocated_bytes, figures.requested_bytes
    words = f"the system refused {size(requested) if requested else 'to give'} more host memory"
    if figures.framework == "ray":
        words = "Ray's memory monitor found the node's RAM above its threshold, and killed a worker"
    elif figures.killed:
        words = "the host or the job's cgroup ran out of memory, and the process was killed"
    if used is not None:
        words += f" while it held {size(used)}"
    limit = figures.allowed_bytes or figures.capacity_bytes
    if limit and figures.framework == "ray" and figures.free_bytes is not None:
        return f"{words}; the node was using {size(limit - figures.free_bytes)} of {size(limit)}"
    return f"{words}; the limit is {size(limit)}" if limit else words
