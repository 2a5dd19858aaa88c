import os
import sys

import pytest

from stormlog._cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `stormlog` in this process and in `tmp_path`. Gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    # Typer replaces the hook, and a setting may be put into the environment.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["stormlog", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return command
