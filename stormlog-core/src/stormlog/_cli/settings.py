"""Defaults for the command's options, from the environment and from `[tool.stormlog]`."""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stormlog._base.errors import StormlogError

_FILE = "pyproject.toml"
_OUR_TABLE = re.compile(
    r"""^[ \t\[]*["']?tool["']?\s*\.\s*["']?stormlog(?![\w-])|^\[tool][^[]*^stormlog\b""",
    re.MULTILINE,
)
# Their variables are read where they are used, since they hold for the Python API too.
_READ_ELSEWHERE = ("accept", "disable", "max-disk", "prometheus", "prometheus-textfile")


def _word(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise StormlogError(f"It takes one word or number, not {json.dumps(value, default=str)}.")
    if "\ufffd" in str(value):
        raise StormlogError("It is not UTF-8 text.")
    return str(value)


def _words(value: object) -> list[str]:
    return [_word(item) for item in (value if isinstance(value, list) else [value])]


def _one_of(choices: tuple[str, ...], value: object) -> str:
    if (word := _word(value).strip().lower()) not in choices:
        raise StormlogError(f"{value!r} is not one of {', '.join(choices)}.")
    return word


def _interval(value: object) -> float:
    from stormlog._sampling.sampler import check_interval

    try:
        seconds = float(_word(value))
    except ValueError:
        raise StormlogError(f"{value!r} is not a number of seconds.") from None
    check_interval(seconds)
    return seconds


def _max_disk(value: object) -> str:
    from stormlog._storage.retention.cap import cap_bytes

    return str(cap_bytes(_word(value)))


def _disable(value: object) -> list[str]:
    from stormlog._plugins.discovery import ESCALATION, disabled_names, discover

    known = {ESCALATION, *(plugin.name for plugin in discover(_words(value)))}
    for name in disabled_names(_words(value)) - known:
        raise StormlogError(f"There is no {name!r}. There are: {', '.join(sorted(known))}.")
    return _words(value)


def _accept(value: object) -> list[str]:
    from stormlog._analysis.accept import rules

    return [rule.text for rule in rules(_words(value))]


def _endpoint(value: object) -> str:
    from stormlog._sampling.prometheus.destinations import outputs

    outputs(_word(value), None)
    return _word(value)


def _textfile(value: object) -> str:
    from stormlog._sampling.prometheus.destinations import outputs

    outputs(None, _word(value))
    return _word(value)


def _limit(value: object) -> str:
    from stormlog._analysis.diff.gate import parse_limit

    return parse_limit(_word(value)).text


def _severity(value: object) -> str:
    from stormlog._model.records import SEVERITIES

    return _one_of(SEVERITIES, value)


# Each is named as its option is. The function checks a value, and returns it as the option's.
_CHECKS: dict[str, Callable[[object], object]] = {
    "accept": _accept,
    "disable": _disable,
    "fail-on": _severity,
    "format": partial(_one_of, ("text", "json")),
    "interval": _interval,
    "max-disk": _max_disk,
    "max-increase": _limit,
    "prometheus": _endpoint,
    "prometheus-textfile": _textfile,
}


def settings() -> dict[str, Callable[[], Any]]:
    """Those that are set. A value is checked when it is asked for, which a flag forestalls."""
    found: dict[str, Callable[[], Any]] = {}
    file = _nearest_file()
    for written, value in (_table(file) if file else {}).items():
        key = written.replace("_", "-")
        if key not in _CHECKS:
            known = ", ".join(_CHECKS)
            raise StormlogError(f"{file}: [tool.stormlog] has no setting {written!r}. Use {known}.")
        if key in found:
            raise StormlogError(f"{file}: [tool.stormlog] has {key} twice, with - and with _.")
        if file and key == "prometheus-textfile" and value and isinstance(value, str):
            value = str(file.parent / os.path.expanduser(value))
        found[key] = _when_asked(key, value, f"{file}: {written} in [tool.stormlog]")
    for key in _CHECKS:
        variable = f"STORMLOG_{key.upper().replace('-', '_')}"
        if given := os.environ.get(variable):
            found[key] = _when_asked(key, given, variable)
            if key in _READ_ELSEWHERE:
                del found[key]
    return found


def _when_asked(key: str, value: object, origin: str) -> Callable[[], object]:
    # A plain function, since the help would print any other callable's repr.
    def checked() -> object:
        try:
            return _CHECKS[key](value)
        except StormlogError as error:
            raise StormlogError(f"{origin}: {error}") from None

    return checked


def _nearest_file() -> Path | None:
    with suppress(OSError):  # the working directory may be gone
        here = Path.cwd()
        return next(filter(os.path.isfile, (f / _FILE for f in (here, *here.parents))), None)
    return None


def _table(file: Path) -> dict[str, object]:
    """A file that does not address us is not ours to find fault with."""
    try:
        data = file.read_bytes()
    except OSError:
        return {}
    text = re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    if "stormlog" not in text:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        tools = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        if not _OUR_TABLE.search(text):
            return {}
        raise StormlogError(f"{file}: cannot read [tool.stormlog]: {error}.") from None
    table = tools.get("stormlog", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise StormlogError(f"{file}: tool.stormlog must be a table, written [tool.stormlog].")
    return table
