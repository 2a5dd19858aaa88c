"""The `stormlog` command's entry. Its start and end are added to every job's time."""

import gc


def main() -> None:
    # Imports make many objects and no garbage, and at exit there is no need to look for any.
    gc.disable()
    from stormlog._cli import main as run_command

    gc.freeze()
    gc.enable()
    try:
        run_command()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
