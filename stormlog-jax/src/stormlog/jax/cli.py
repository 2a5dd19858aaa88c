"""The `jaxmemprof` command."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import stormlog.jax
from stormlog._profilers.commands.arguments import (
    COUNT,
    add_oom_flags,
    add_option,
    add_switch,
    oom_settings,
)
from stormlog._profilers.commands.console import say
from stormlog._profilers.commands.main import run
from stormlog._profilers.commands.tool import Tool


class _Tool(Tool):
    name, framework, title = "jaxmemprof", "jax", "JAX Stormlog"
    device_help = "an index, cpu, gpu or tpu"
    saves_bytes = True
    own_process_flags = ("profile",)

    def add_flags(self, commands: Mapping[str, ArgumentParser]) -> None:
        track, analyze = commands["track"], commands["analyze"]
        for parser in (commands["monitor"], track):
            add_option(parser, "--max-history", COUNT, 10000, "the samples to keep")
        add_switch(track, "--profile", "save JAX's own memory profile")
        add_oom_flags(track)
        analyze.add_argument("--output", metavar="DIR", help="a folder for analysis.json and plots")
        analyze.add_argument("--plot", nargs="?", const="", help="draw the timeline here")

    def environment(self, options: Namespace) -> dict[str, Any]:
        system = stormlog.jax.get_system_info()
        return {
            "system": system,
            "backend": system.get("backend"),
            "device": system.get("device_info"),
        }

    def tracker(self, options: Namespace, **settings: Any) -> Any:
        return stormlog.jax.MemoryTracker(
            alert_threshold_mb=options.threshold,
            device_index=options.device or 0,
            max_history=options.max_history,
            save_device_profile_on_stop=options.profile,
            **oom_settings(options),
            **settings,
        )

    def stop(self, tracker: Any, options: Namespace) -> None:
        if path := tracker.stop_tracking().device_memory_profile_path:
            say(f"Device memory profile saved to {path}")

    def analyzer(self) -> Any:
        return stormlog.jax.MemoryAnalyzer()


def main(argv: list[str] | None = None) -> int:
    """Run `jaxmemprof` with these arguments, or the process's own, and return its exit code."""
    return run(_Tool(), argv)


if __name__ == "__main__":
    sys.exit(main())
