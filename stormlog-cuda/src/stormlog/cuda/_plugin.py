"""The `cuda` plugin's hooks."""

from collections.abc import Iterator
from contextlib import closing

from stormlog.cuda._collector import ALL_AS_ONE, NO_PROCESS_FIGURES, DriverMemory, has_foreign_pids
from stormlog.cuda._nvml import Driver, Unavailable, is_gvisor
from stormlog.plugin import Collector, Device, Unmeasured, hookimpl, within

_PATIENCE_S = 3.0


@hookimpl
def stormlog_collectors() -> list[Collector]:
    return [DriverMemory()]


@hookimpl
def stormlog_idle_reason() -> str | None:
    try:
        within(_PATIENCE_S, lambda: Driver(lambda gap: None).close())
    except Unavailable as error:
        return str(error)
    except TimeoutError:
        pass  # only a driver with GPUs to wake up takes this long
    return None


@hookimpl
def stormlog_devices() -> list[Device]:
    with closing(Driver(lambda gap: None)) as driver:
        return [gpu.device for gpu in driver.gpus]


@hookimpl
def stormlog_limitations() -> Iterator[str]:
    gaps: list[Unmeasured] = []
    with closing(Driver(gaps.append)) as driver:
        lists = [gpu.processes() or {} for gpu in driver.gpus]
    yield "The driver keeps no high-water mark, so its figures can miss a spike between samples."
    for gap in gaps:
        yield f"No figures for {gap.what}: {gap.reason}."
    if driver.forbidden:
        yield f"This user may not use {', '.join(driver.forbidden)}."
    if any(None in listed.values() for listed in lists):
        yield f"A job's share of a GPU is unknown: {NO_PROCESS_FIGURES}."
    if is_gvisor() or any(gpu.repeats_pid_1 for gpu in driver.gpus):
        yield f"A job's share of a GPU is unknown unless it has one process there: {ALL_AS_ONE}."
    if any(map(has_foreign_pids, lists)):
        yield (
            "The driver lists process ids that do not exist here. In a container, a job's share of"
            " a GPU is unknown unless that is started with --pid=host."
        )
