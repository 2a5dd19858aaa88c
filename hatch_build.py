"""Make the root wheel tell pip that it contains the five members.

A plugin requires `stormlog-core`, and pip ignores `Provides-Dist`. So the wheel carries a
`.dist-info` folder for each member, which lists no code and is uninstalled with the wheel.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import ProjectMetadata

# With it, a version still satisfies `==`, no public index can offer it, and the folder is not the
# one that the real member installs. `stormlog doctor` tells the two apart by it.
LABEL = "+bundled"
# `uv pip check` takes a distribution without this file for a broken one.
WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class BundledMembers(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        for settings in Path(self.root).glob("stormlog-*/pyproject.toml"):
            member = ProjectMetadata(str(settings.parent), self.metadata.plugin_manager)
            info = f"{member.name.replace('-', '_')}-{member.version}{LABEL}.dist-info"
            files = {"METADATA": describe(member), "WHEEL": WHEEL}
            files["RECORD"] = "".join(f"{info}/{name},,\n" for name in (*files, "RECORD"))
            (self._folder / info).mkdir()
            for name, text in files.items():
                (self._folder / info / name).write_text(text)
        # A wheel may have only one `.dist-info` at its top. This is installed to the same place.
        data = f"{self.metadata.name}-{self.metadata.version}.data/purelib"
        build_data["force_include"][str(self._folder)] = data

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)


def describe(member: ProjectMetadata) -> str:
    """Only its extras require anything, since the root wheel brings no framework."""
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {member.name}",
        f"Version: {member.version}{LABEL}",
        "Summary: Installed and removed as a part of the distribution stormlog",
    ]
    for extra, requirements in member.core.optional_dependencies.items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f"Requires-Dist: {text}; extra == '{extra}'" for text in requirements]
    return "\n".join(lines) + "\n"
