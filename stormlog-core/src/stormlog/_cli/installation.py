"""What is installed, and whether it fits together."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata

from stormlog._plugins.discovery import Plugin

_MEMBERS = ("stormlog-core", "stormlog-torch", "stormlog-jax", "stormlog-tf", "stormlog-cuda")
# How the root wheel ends the versions of the members that it contains. See hatch_build.py.
_BUNDLED = "+bundled"


def versions(plugins: list[Plugin]) -> dict[str, str]:
    """Python's, the plugins' and those of the installed packages that the plugins require."""
    found = {"python": sys.version.split()[0]}
    for plugin in plugins:
        distribution = plugin.entry_point.dist if plugin.entry_point else None
        if distribution is None or distribution.name in found:
            continue
        found[distribution.name] = distribution.version
        for requirement in distribution.requires or ():
            if re.search("['\"]dev['\"]", requirement):
                continue
            name = re.split(r"[^\w.-]", requirement)[0]
            # TensorFlow's builds have several names.
            for build in (name, f"{name}-cpu"):
                if version := _installed(build):
                    found.setdefault(build, version)
    return found


def install_problems() -> Iterator[str]:
    members = [
        name
        for name in _MEMBERS
        if any(not each.version.endswith(_BUNDLED) for each in metadata.distributions(name=name))
    ]
    if members and _installed("stormlog"):
        yield (
            f"Both stormlog and {', '.join(members)} are installed. They own the same files, so"
            " removing or upgrading one breaks the other. Uninstall stormlog first, then the"
            " others, and install either stormlog or its parts again."
        )


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
