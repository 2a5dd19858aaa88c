"""Run `stormlog` in the tests' own process, for what needs no job, pipe or terminal."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

from stormlog._cli import main


def cli_here(*arguments, cwd, env=None):
    """As `support.cli`, without the start of a Python."""
    argv, out, err = ["stormlog", *map(str, arguments)], io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", argv)
        # Typer replaces the hook, and a setting may be put into the environment.
        patch.setattr(sys, "excepthook", sys.excepthook)
        patch.setattr(os, "environ", {**os.environ, **(env or {})})
        with pytest.raises(SystemExit) as exited:
            main()
    return subprocess.CompletedProcess(argv, exited.value.code, out.getvalue(), err.getvalue())
