"""`stormlog plugins`."""

from typing import Any

from stormlog._base.blocks import table
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._model.interfaces import Collector
from stormlog._plugins.discovery import DISABLE_VARIABLE, Plugin, discover


def plugins(output_format: FormatOption = Format.text) -> None:
    """List the plugins: what each provides, and why it is idle or has failed."""
    rows = [describe_plugin(plugin) for plugin in discover()]
    cells = [
        (
            row["name"],
            row["state"],
            f"{row['distribution']} {row['version']}",
            ", ".join(row["provides"]),
            row["reason"] or "",
        )
        for row in rows
    ]
    headings = ("Plugin", "State", "From", "Provides", "Reason")
    print_result(output_format, rows, [table(headings, cells)])


def describe_plugin(plugin: Plugin) -> dict[str, Any]:
    if plugin.disabled:
        idle = f"switched off by {DISABLE_VARIABLE}"
    else:
        idle = plugin.attempt(lambda: str(plugin.call("stormlog_idle_reason") or "")) or ""
        # Making its collectors is cheap, and shows a fault before a job would.
        plugin.gather("stormlog_collectors", Collector)
    distribution = plugin.entry_point.dist if plugin.entry_point else None
    return {
        "name": plugin.name,
        "distribution": distribution and distribution.name,
        "version": distribution and distribution.version,
        "provides": plugin.provides,
        "state": "failed" if plugin.failure else "idle" if idle else "ready",
        "reason": plugin.failure or idle or None,
    }
