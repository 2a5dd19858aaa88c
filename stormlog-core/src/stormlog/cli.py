"""The `gpumemprof` command."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import stormlog
from stormlog._base.lazy import is_installed
from stormlog._profilers.commands.arguments import (
    COUNT,
    INDEX,
    PERCENT,
    add_oom_flags,
    add_option,
    add_switch,
)
from stormlog._profilers.commands.console import ERROR, USAGE, CommandError, say
from stormlog._profilers.commands.main import run
from stormlog._profilers.commands.tool import Tool

_NO_ACCELERATOR = "PyTorch has no accelerator here"
_DETAILS = ("architecture", "cpu_count_logical", "memory_available", "memory_percent")


class _Tool(Tool):
    """It is in the core, since without PyTorch it reads the host."""

    name, framework, title = "gpumemprof", "torch", "Stormlog"
    device_help, device_type = "an index", staticmethod(INDEX)
    interval_s = 0.1
    saves_series = False
    own_process_flags = ("watchdog", "native_history")

    def add_flags(self, commands: Mapping[str, ArgumentParser]) -> None:
        info, track, diagnose = commands["info"], commands["track"], commands["diagnose"]
        add_option(info, "--device", INDEX, None, self.device_help)
        add_switch(info, "--detailed", "add all that is known")
        add_switch(track, "--watchdog", "empty this process's cache at an alert")
        add_option(track, "--warning-threshold", PERCENT, 80.0, "percent of the device")
        add_option(track, "--critical-threshold", PERCENT, 95.0, "percent of the device")
        add_oom_flags(track)
        add_switch(diagnose, "--native-history", "add CUDA's snapshot")
        add_option(diagnose, "--native-history-max-entries", COUNT, 100000, "the entries in it")

    def environment(self, options: Namespace) -> dict[str, Any]:
        from stormlog._profilers.formats.files import system_info

        backend, version, gpu = _backend(options), "Not installed", {"error": "No PyTorch"}
        if has_torch := is_installed("torch"):
            from stormlog.torch.cli import version_and_gpu

            version, gpu = version_and_gpu(options.device)
        system = system_info() | {
            "torch_available": has_torch,
            "pytorch_version": version,
            "cuda_available": backend in ("cuda", "rocm"),
            "rocm_available": backend == "rocm",
            "mps_available": backend == "mps",
            "detected_backend": backend,
        }
        return {"system": system, "gpu": gpu}

    def information(self, options: Namespace) -> dict[str, Any]:
        found = self.environment(options)
        shown = {k: v for k, v in found["system"].items() if options.detailed or k not in _DETAILS}
        rss = stormlog.CPUMemoryProfiler().get_summary()["baseline_rss"]
        return shown | {"process_rss": stormlog.format_bytes(rss), "gpu": found["gpu"]}

    def tracker(self, options: Namespace, **settings: Any) -> Any:
        backend = _backend(options)
        if options.native_history and backend not in ("cuda", "rocm"):
            raise CommandError(f"--native-history needs CUDA, and the backend is {backend}.", ERROR)
        if backend != "cpu":
            from stormlog.torch.cli import device_tracker

            return device_tracker(options, backend, settings)
        for flag in ("watchdog", "oom_flight_recorder"):
            if getattr(options, flag):
                say(f"--{flag.replace('_', '-')} has nothing to act on: {_NO_ACCELERATOR}.")
        tracker = stormlog.CPUMemoryTracker(**settings)
        tracker._meter.reason = _NO_ACCELERATOR
        return tracker

    def stop(self, tracker: Any, options: Namespace) -> None:
        if options.native_history:
            tracker.collector.save_history(options.bundle)
        tracker.stop_tracking()


def _backend(options: Namespace) -> str:
    backend = stormlog.detect_torch_runtime_backend() if is_installed("torch") else "cpu"
    if options.device and backend == "cpu":
        raise CommandError(f"Unknown device {options.device}: {_NO_ACCELERATOR}.", USAGE)
    return backend


def main(argv: list[str] | None = None) -> int:
    """Run `gpumemprof` with these arguments, or the process's own, and return its exit code."""
    return run(_Tool(), argv)


if __name__ == "__main__":
    sys.exit(main())
