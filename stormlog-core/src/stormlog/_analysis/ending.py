"""The built-in `ending` analyzer: why the run did not complete."""

import signal

import attrs

from stormlog import _series
from stormlog._analysis.devices import DeviceUse, device_uses
from stormlog._analysis.status import Ending, ending_of
from stormlog._events import Raised
from stormlog._hookspecs import hookimpl
from stormlog._oom.figures import Figures
from stormlog._records import HOST, Finding
from stormlog._storage.recording import Recording
from stormlog._text import size

_OOM_ADVICE = {
    "request_too_large": (
        "No amount of freeing would make this fit. Check the shapes on this line for an unintended"
        " broadcast, or compute it in chunks."
    ),
    "shared_memory": (
        "Enlarge /dev/shm (docker run --shm-size), or use fewer loader workers or less prefetching."
    ),
    "host_memory": "Hold less on the host (smaller batches, fewer workers), or get more memory.",
    "unknown": "Fix any leak reported here first. Otherwise lower the batch size or the precision.",
}


@hookimpl
def stormlog_analyze(recording: Recording) -> list[Finding]:
    ending = ending_of(recording)
    if ending.status in ("completed", "running", "interrupted", "incomplete"):
        return []
    uses = device_uses(recording)
    host = next((use for use in uses if use.name == HOST), None)
    if ending.oom:
        finding = _oom_error(recording, *ending.oom, uses)
    elif ending.status in ("oom", "killed"):
        finding = _killed(recording, ending, host)
    elif ending.failure:
        raised = ending.failure.chain[0]
        title = f"Uncaught {raised.type}: {_first_line(raised.message)}".removesuffix(": ")
        finding = Finding(kind="failure", severity="low", title=title, location=raised.location)
    elif ending.ended and ending.ended.signal:
        title = f"Ended by signal {ending.ended.signal}: {signal.strsignal(ending.ended.signal)}"
        finding = Finding(kind="failure", severity="low", title=title)
    else:
        return []
    return [attrs.evolve(finding, process=ending.failure.process if ending.failure else None)]


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]


def _only_device(uses: list[DeviceUse]) -> str | None:
    """The device of a message that names none, if the job allocated on just one."""
    accelerators = [use for use in uses if use.name != HOST]
    used = [use for use in accelerators if use.allocated_bytes] or accelerators or uses
    return used[0].name if len(used) == 1 else None


def _oom_error(
    recording: Recording, raised: Raised, message: Figures, uses: list[DeviceUse]
) -> Finding:
    name = message.device or _only_device(uses)
    use = next((use for use in uses if use.name == name), None)
    capacity = message.capacity_bytes or (use.capacity_bytes if use else None)
    requested = message.requested_bytes
    if message.shared_memory:
        cause, capacity = "shared_memory", None
    elif requested and capacity and requested > capacity:
        cause = "request_too_large"
    else:
        cause = "host_memory" if name == HOST else "unknown"
    title = "Out of shared memory" if message.shared_memory else "Out of memory"
    if name and not message.shared_memory:
        title += f" on {name}"
    if requested:
        title += f": a request for {size(requested)} failed"
    too_large = f"{size(requested)} is more than all {size(capacity)} of {name}"
    return Finding(
        kind="oom",
        severity="critical",
        title=title,
        cause=cause,
        why=too_large if cause == "request_too_large" else _first_line(raised.message) or None,
        advice=_OOM_ADVICE[cause],
        location=raised.location,
        device=name,
        bytes=requested,
        evidence={
            "requested_bytes": requested,
            "capacity_bytes": capacity,
            "allocated_bytes": _last_job_bytes(recording)
            if name == HOST
            else message.allocated_bytes,
            "error": f"{raised.type}: {raised.message}",
        },
    )


def _last_job_bytes(recording: Recording) -> int | None:
    """The job's memory just before it began to shut down."""
    job = recording.timeline(_series.JOB)
    if job is None:
        return None
    closed_s = min((s.end_s for s in recording._sources if s.closed), default=recording.duration_s)
    return int(job.values[job.times_s >= min(closed_s, job.times_s[-1]) - 1].max())


def _killed(recording: Recording, ending: Ending, host: DeviceUse | None) -> Finding:
    used, capacity = _last_job_bytes(recording), host.capacity_bytes if host else None
    evidence = {"requested_bytes": None, "capacity_bytes": capacity, "allocated_bytes": used}
    usage = f"the job last used {size(used)} of {size(capacity)}"
    if ending.kernel_oom_kills:
        return Finding(
            kind="oom",
            severity="critical",
            title="Killed by the kernel for lack of memory",
            cause="host_memory",
            why=f"the kernel's count of out-of-memory kills rose, and {usage}",
            advice=_OOM_ADVICE["host_memory"],
            device=HOST,
            bytes=used,
            evidence={**evidence, "oom_kills": ending.kernel_oom_kills},
        )
    counted = recording.timeline(_series.OOM_KILLS) is not None
    kernel = "counted no out-of-memory kill" if counted else "does not show its out-of-memory kills"
    return Finding(
        kind="killed",
        severity="medium",
        title="Killed by SIGKILL",
        why=f"the kernel {kernel}, and {usage}",
        advice="Look for who sent it: a scheduler's time or memory limit, a pre-emption or a user.",
        device=HOST,
        evidence=evidence,
    )
