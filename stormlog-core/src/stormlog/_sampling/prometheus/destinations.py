"""Where the user wants the figures."""

import os
import re
from pathlib import Path

import attrs

from stormlog._base.errors import StormlogError
from stormlog._base.lazy import check_installed

ENDPOINT_VARIABLE = "STORMLOG_PROMETHEUS"
TEXTFILE_VARIABLE = "STORMLOG_PROMETHEUS_TEXTFILE"

_ADDRESS = re.compile(
    r"(?:(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]+))?:)?(?P<port>\d{1,5})", re.ASCII
)


@attrs.frozen(kw_only=True)
class Outputs:
    address: tuple[str, int] | None
    # A *.prom file, or a folder for one.
    textfile: Path | None


def outputs(endpoint: str | None, textfile: str | os.PathLike[str] | None) -> Outputs | None:
    if not (endpoint or textfile):
        return None
    try:
        check_installed("prometheus_client")
    except ModuleNotFoundError as error:
        raise StormlogError(str(error)) from None
    path = Path(textfile).absolute() if textfile else None
    if path and path.suffix != ".prom" and not os.path.isdir(path):
        raise StormlogError(f"{textfile} must be a folder, or a file whose name ends in .prom.")
    return Outputs(address=_address(endpoint) if endpoint else None, textfile=path)


def _address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not (match and 0 < int(match["port"]) < 2**16):
        raise StormlogError(
            f"Cannot listen on {text!r}. Give a port from 1 to 65535, or HOST:PORT."
        )
    return match["v6"] or match["host"] or "127.0.0.1", int(match["port"])
