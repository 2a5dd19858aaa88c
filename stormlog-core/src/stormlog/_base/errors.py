"""The errors that Stormlog raises on purpose."""


class StormlogError(Exception):
    """Bad input. The message names the cause and the remedy, and needs no traceback."""


class StoppedError(Exception):
    """A look inside the job must end now. The message says why."""


def describe(error: BaseException) -> str:
    """Name an exception and its message, even if its `__str__` is broken."""
    return f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # noqa: BLE001 - somebody else's __str__
        return ""
