"""`stormlog doctor`."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from stormlog._base.blocks import Block, line, listing
from stormlog._base.text import size
from stormlog._builtin.host.limits import read_limits
from stormlog._cli import installation
from stormlog._cli.doctor_child import Examination, examine
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._cli.plugins import describe_plugin
from stormlog._cli.progress import progress
from stormlog._model import series_names
from stormlog._model.format import converter
from stormlog._plugins.discovery import discover
from stormlog._process.host.machine import Machine, address_space_limit

_LIMIT_LABELS = {
    "available_bytes": "RAM available",
    "cgroup_limit_bytes": "cgroup limit",
    "address_space_bytes": "address space (ulimit -v)",
    "shm_free_bytes": "/dev/shm free",
}


def doctor(
    check: Annotated[
        bool,
        typer.Option("--check", help="Run a small operation on each device. Exit 1 if one fails."),
    ] = False,
    output_format: FormatOption = Format.text,
) -> None:
    """Show versions, devices and limits, and what cannot be measured here."""
    result, examined = survey(check=check)
    print_result(output_format, result, _blocks(result, examined))
    if check and any(
        e.error or any(c.verdict != "works" for c in e.checks.values()) for e in examined
    ):
        raise typer.Exit(1)


def survey(*, check: bool) -> tuple[dict[str, Any], list[Examination]]:
    plugins = discover()
    rows = [describe_plugin(plugin) for plugin in plugins]
    asked = [
        plugin
        for plugin, row in zip(plugins, rows, strict=True)
        if row["state"] == "ready"
        and {"stormlog_devices", "stormlog_limitations"} & set(plugin.hooks)
    ]
    # Checks take turns, since two frameworks on one GPU would starve each other.
    with progress("Asking each plugin"), ThreadPoolExecutor(1 if check else None) as pool:
        examined = list(pool.map(lambda plugin: examine(plugin, check=check), asked))

    machine = Machine(os.getpid())
    readings = {series.name: value for series, value in read_limits(machine).items()}
    limits = (
        readings[series_names.FREE],
        machine.cgroup and machine.cgroup.limit_bytes,
        address_space_limit(),
        readings.get(series_names.SHM_FREE),
    )
    result = {
        "versions": installation.versions(plugins),
        "limits": dict(zip(_LIMIT_LABELS, limits, strict=True)),
        "plugins": rows,
        "examined": converter.unstructure(examined, list[Examination]),
        "problems": list(installation.install_problems()),
    }
    return result, examined


def _blocks(result: dict[str, Any], examined: list[Examination]) -> Iterator[Block]:
    devices: list[tuple[str, ...]] = []
    unmeasured: list[tuple[str, str]] = []
    problems = [("install", problem) for problem in result["problems"]]
    for row in result["plugins"]:
        if row["reason"]:
            (problems if row["state"] == "failed" else unmeasured).append(
                (row["name"], row["reason"])
            )
    for found in examined:
        unmeasured += [(found.plugin, limitation) for limitation in found.limitations]
        if found.error:
            problems.append((found.plugin, found.error))
        for device in found.devices:
            outcome = found.checks.get(device.name)
            capacity = size(device.capacity_bytes) if device.capacity_bytes else ""
            verdict = outcome.verdict.replace("_", " ") if outcome else ""
            devices.append((found.plugin, device.name, device.model or "", capacity, verdict))
            if outcome and outcome.advice:
                problems.append(
                    (found.plugin, f"{device.name}: {outcome.advice} ({outcome.error})")
                )

    sections: dict[str, list[Any]] = {
        "Versions": [(", ".join(f"{name} {v}" for name, v in result["versions"].items()),)],
        "Devices": devices,
        "Limits": [
            (_LIMIT_LABELS[name], "none found" if value is None else size(value))
            for name, value in result["limits"].items()
        ],
        "Not measured here": unmeasured,
        "Problems": problems,
    }
    for title, cells in sections.items():
        if cells:
            yield from (line(title, "title"), listing(cells, 2))
