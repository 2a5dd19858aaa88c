"""PyTorch's classes, on the CPU build and on a stand-in for MPS."""

import signal

import pytest
import torch
from profilers.classes import own_process, program_for_0_4
from stormlog_torch.hardware import CAPACITY, Accelerator

import stormlog
from stormlog.cli import main
from support import MIB


def check_without_an_accelerator_the_cpu_classes_are_named():
    for build in (stormlog.GPUMemoryProfiler, stormlog.MemoryTracker):
        with pytest.raises(RuntimeError, match="CPUMemoryProfiler"):
            build()
        for device in ("cpu", "nonsense", -1):
            with pytest.raises(ValueError, match=str(device)):
                build(device)


def check_without_an_accelerator_the_command_reads_the_host():
    assert "Detected Backend: cpu" in own_process.output_of(main, "info --detailed")
    own_process.output_of(main, "info --device 1", 2)
    own_process.results_of_tracking_until(signal.SIGTERM, main, "track --format json")


def check_a_program_written_for_0_4():
    program_for_0_4.plots_and_utilities()


def check_what_mps_does_not_count_is_named():
    torch.backends.mps.is_available = lambda: True
    mps, torch.mps.synchronize = Accelerator("mps", ["cc"]), lambda: None
    result = stormlog.GPUMemoryProfiler().profile_function(mps.allocate, 0, MIB, spike=9 * MIB)
    assert (result.memory_allocated, result.memory_freed) == (10 * MIB, 9 * MIB)
    assert result.memory_after.unmeasured == (
        "max_memory_reserved",
        "active_memory",
        "inactive_memory",
    )
    assert result.to_dict()["memory_after"]["active_memory"] is None
    sample = stormlog.build_device_memory_collector().sample()
    assert (sample.used_bytes, sample.total_bytes, sample.free_bytes) == (20 * MIB, CAPACITY, None)
