"""The `stormlog` command's entry. Its start and end are added to every job's time."""

import gc
import os
import sys
from contextlib import suppress

from stormlog._isolation import claim_process


def main() -> None:
    claim_process()
    # Imports make many objects and no garbage, and at exit there is no need to look for any.
    gc.disable()
    from stormlog._cli import main as run_command

    gc.freeze()
    gc.enable()
    try:
        run_command()
    finally:
        gc.freeze()


def autorun() -> None:
    """What a Python that was started with STORMLOG_RECORD turns into."""
    from stormlog._capture.boot.autostart import VARIABLE

    value, command = sys.argv[1], [sys.executable, *sys.argv[2:]]
    os.environ[VARIABLE] = value
    claim_process()
    try:
        from stormlog._cli.autorun import prepare

        run = prepare(command, None if value.lower() in ("1", "true", "yes", "on") else value)
    except Exception as error:  # noqa: BLE001 - whatever is wrong with us, the job must run
        with suppress(OSError):
            os.write(2, f"Stormlog: not recording. {ascii(str(error))[1:-1]}\n".encode())
        del os.environ[VARIABLE]
        os.execv(sys.executable, command)
    run()


if __name__ == "__main__":
    main()
