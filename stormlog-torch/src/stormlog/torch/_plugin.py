"""The `torch` plugin's hooks. Only those that `doctor` calls, in a child process, import torch."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from stormlog.plugin import (
    Advice,
    Collector,
    Device,
    FailedRequest,
    Inspector,
    hookimpl,
    is_installed,
)
from stormlog.torch import _devices, _oom
from stormlog.torch._allocators import NO_CPU_COUNTERS, Allocators
from stormlog.torch._compilations import Compilations
from stormlog.torch._history import History
from stormlog.torch._inspector import Tensors
from stormlog.torch._oom_snapshot import OomSnapshot
from stormlog.torch._pinned import PinnedMemory
from stormlog.torch._private_pools import PrivatePools
from stormlog.torch._ranks import Groups, Launcher
from stormlog.torch._steps import Steps
from stormlog.torch._techniques import Checkpointing

if TYPE_CHECKING:
    from stormlog.plugin import Estimate, Estimator


@hookimpl
def stormlog_collectors() -> list[Collector]:
    steps, history = Steps(), History()
    return [
        steps,
        Allocators(steps.device_types, pass_on=history.see),
        history,
        Compilations(),
        Checkpointing(),
        PrivatePools(),
        PinnedMemory(),
        OomSnapshot(),
        Groups(),
        Launcher(),
    ]


@hookimpl
def stormlog_inspectors() -> list[Inspector]:
    return [Tensors()]


@hookimpl
def stormlog_out_of_memory(error: BaseException) -> FailedRequest | None:
    return _oom.failed_request(error)


@hookimpl
def stormlog_advice() -> list[Advice]:
    return _oom.ADVICE


@hookimpl
def stormlog_estimators() -> list["Estimator"]:
    from stormlog.plugin import Estimator

    def estimate(function: Callable[[], object]) -> "Estimate":
        from stormlog.torch._estimate import estimate_for_fit

        return estimate_for_fit(function)

    def estimate_script(*arguments: Any) -> NoReturn:
        from stormlog.torch._estimate import script

        script.estimate_script(*arguments)

    return [
        Estimator(
            name="torch", packages=("torch",), estimate=estimate, estimate_script=estimate_script
        )
    ]


@hookimpl
def stormlog_idle_reason() -> str | None:
    return None if is_installed("torch") else "PyTorch is not installed"


@hookimpl
def stormlog_devices() -> list[Device]:
    import torch

    return [*_devices.accelerators(torch), Device(name="cpu")]


@hookimpl
def stormlog_limitations() -> Iterator[str]:
    import torch

    yield f"Tensors on the CPU: {NO_CPU_COUNTERS}."
    built_for = _devices.built_for(torch)
    if built_for is None:
        yield f"This build of PyTorch, {torch.__version__}, supports no accelerator."
    elif not any(_devices.accelerators(torch)):
        yield f"PyTorch was built for {built_for}, but finds no such device or no driver for it."
    elif built_for == "XPU":
        yield "The XPU allocator does not count split blocks, retries or out-of-memory errors."
    elif built_for == "MPS":
        yield "MPS does not count split blocks, retries or out-of-memory errors."
    elif (allocator := torch.cuda.get_allocator_backend()) != "native":
        yield f"{allocator} does not count split blocks, retries or out-of-memory errors."


@hookimpl
def stormlog_check_device(device: Device) -> None:
    import torch

    _devices.exercise(torch, device.name)
