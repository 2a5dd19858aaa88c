"""What `gpumemprof` needs of PyTorch."""

import gc
from argparse import Namespace
from typing import Any

from stormlog._profilers.commands.arguments import oom_settings
from stormlog._profilers.commands.console import USAGE, CommandError, say
from stormlog._profilers.profiling import require
from stormlog._profilers.profiling.event_trackers import DeviceTracker
from stormlog.torch._profilers.device import TorchCollector, get_gpu_info


def version_and_gpu(device: int | None) -> tuple[str, dict[str, Any]]:
    try:
        return str(require("torch").__version__), get_gpu_info(device)
    except ValueError as error:
        raise CommandError(str(error), USAGE) from None


def device_tracker(options: Namespace, backend: str, settings: dict[str, Any]) -> DeviceTracker:
    collector = TorchCollector("mps" if backend == "mps" and not options.device else options.device)
    if options.native_history:
        entries = options.native_history_max_entries
        settings |= {"enable_native_cuda_history": True, "native_history_max_entries": entries}
    tracker = DeviceTracker(collector=collector, **oom_settings(options), **settings)
    tracker.set_threshold("memory_warning_percent", options.warning_threshold)
    tracker.set_threshold("memory_critical_percent", options.critical_threshold)
    tracker.add_alert_callback(lambda event: say(event.context))
    if options.watchdog:
        allocator = getattr(require("torch"), collector.meter.device.type)
        tracker.add_alert_callback(lambda event: (gc.collect(), allocator.empty_cache()))
    return tracker
