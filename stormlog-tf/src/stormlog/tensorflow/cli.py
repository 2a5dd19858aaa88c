"""The `tfmemprof` command."""

import sys

from stormlog._profilers.commands.main import run


def main(argv: list[str] | None = None) -> int:
    """Run `tfmemprof` with these arguments, or the process's own, and return its exit code."""
    return run("tfmemprof", argv)


if __name__ == "__main__":
    sys.exit(main())
