"""The `tfmemprof` command."""

import sys
import warnings
from argparse import Namespace
from typing import Any

import stormlog.tensorflow
from stormlog._profilers.commands.main import run
from stormlog._profilers.commands.tool import Tool


class _Tool(Tool):
    name, framework, title = "tfmemprof", "tensorflow", "TensorFlow Stormlog"
    device_help = "/CPU:0 or /GPU:N"

    def environment(self, options: Namespace) -> dict[str, Any]:
        system = stormlog.tensorflow.get_system_info()
        return {"system": system, "gpu": system.get("gpu")}

    def tracker(self, options: Namespace, **settings: Any) -> Any:
        # The summary says so if the host's figures stand in for a GPU's.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return stormlog.tensorflow.TensorFlowMemoryTracker(
                alert_threshold_mb=options.threshold, device=options.device, **settings
            )

    def analyzer(self) -> Any:
        return stormlog.tensorflow.TensorFlowAnalyzer()


def main(argv: list[str] | None = None) -> int:
    """Run `tfmemprof` with these arguments, or the process's own, and return its exit code."""
    return run(_Tool(), argv)


if __name__ == "__main__":
    sys.exit(main())
