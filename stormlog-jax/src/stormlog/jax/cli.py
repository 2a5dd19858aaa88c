"""The `jaxmemprof` command."""

import sys

from stormlog._profilers.commands.main import run


def main(argv: list[str] | None = None) -> int:
    """Run `jaxmemprof` with these arguments, or the process's own, and return its exit code."""
    return run("jaxmemprof", argv)


if __name__ == "__main__":
    sys.exit(main())
