"""The units and colours of the charts."""

from typing import Any, NamedTuple

from stormlog._base.text import size

# Each can be told from its neighbours in the stack, on white and on black.
COLORS = {
    "live": "#3b7ddd",
    "cached": "#86c5ee",
    "fragmented": "#e9a23b",
    "private_pools": "#5cb85c",
    "pinned": "#9b6fd6",
    "pool": "#7fd0c0",
    "outside": "#9b6fd6",
    "job": "#3b7ddd",
    "rest_of_job": "#2f9e8f",
    "other_processes": "#9aa3af88",
    "driver": "#7c8696",
    "unexplained": "#c2a878",
    "limit": "#e5484d",
    "finding": "#ee7d80",
    "compilation": "#c76bc0",
    "phase": "#2f9e8f",
}
HEAT_COLORS = "viridis"


class Unit(NamedTuple):
    name: str
    size: float

    def of(self, values: Any) -> Any:
        return values / self.size


def byte_unit(highest: float) -> Unit:
    name = size(highest).rpartition(" ")[2]
    return Unit(name, 1024 ** "BKMGTP".index(name[0]))


def time_unit(duration_s: float) -> Unit:
    units = (Unit("days", 86400), Unit("h", 3600), Unit("min", 60), Unit("s", 1))
    return next((unit for unit in units if duration_s >= 3 * unit.size), None) or (
        units[-1] if duration_s >= 1 else Unit("ms", 0.001)
    )
