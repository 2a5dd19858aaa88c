"""What sets one `*memprof` command apart. Each command's module hands its own to `main.run`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stormlog._profilers.profiling.tracker import Tracker


class Tool:
    """Its methods import what they need, so that `--help` is quick and needs no framework."""

    name: str
    # The name of its plugin.
    framework: str
    # The heading of `info`.
    title: str
    device_help: str
    device_type: Callable[[str], object] = str
    interval_s = 1.0
    # It saves a series of levels, and alerts above `--threshold`. Otherwise it saves events or
    # snapshots, and alerts at a share of the device.
    saves_series = True
    # A series is in bytes and its alerts are counted. Otherwise it is in MB, and they are listed.
    saves_bytes = False
    # The flags that act on the framework in the command's own process, and so on no job.
    own_process_flags: tuple[str, ...] = ()

    def add_flags(self, commands: Mapping[str, ArgumentParser]) -> None:
        """Add the flags that the other commands do not have."""

    def environment(self, options: Namespace) -> dict[str, Any]:
        """The `system` and the devices, for a bundle's environment.json."""
        raise NotImplementedError

    def information(self, options: Namespace) -> dict[str, Any]:
        """What `info` prints."""
        return dict(self.environment(options)["system"])

    def tracker(self, options: Namespace, **settings: Any) -> "Tracker":
        """One for the command's own process. `settings` are those that every tracker takes."""
        raise NotImplementedError

    def stop(self, tracker: Any, options: Namespace) -> None:
        """Stop it, and save what the framework itself has recorded."""
        tracker.stop_tracking()

    def analyzer(self) -> Any:
        """The analyzer of its series."""
        raise NotImplementedError
