"""Take user names, host names, home paths and secrets out of data that will be made public."""

import getpass
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from stormlog._model.redaction.values import HIDDEN, NAME_OF_SECRET
from stormlog._storage.write.secrets import hide_secrets

_HOME = re.compile(
    r"""(?:\b[A-Za-z]:|(?:/[\w.-]+)*?)[/\\]+(?:home\d*|homes|[Uu]sers)[/\\]+"""
    r"""(?P<user>[^/\\'":,;\s]+(?: [^/\\'":,;\s]+(?=\\))?)|(?<![\w.~-])/root\b"""
)
_NAMED_AFTER_USER = re.compile(r"(?:torchinductor_|pytest-of-)(?P<user>[\w.-]+)")
# As source code, a header or a setting gives one. The values in `key=len` and `token=token` stay.
_ASSIGNED = re.compile(
    rf"""(?<![\w.-])({NAME_OF_SECRET}['"]?\]?\s*[:=]\s*[rbf]?)(['"]).*?(?:\2|$)"""
    rf"""|(?<![\w.-])({NAME_OF_SECRET}[:=] ?|Bearer |Basic )(?=[\w./+=-]*\d)[\w./+=-]{{6,}}""",
    re.IGNORECASE,
)
_TELLTALE = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"
    r"|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.(?:com|org|net|edu|gov|io|ai|[a-z]{2})\b(?![.(])"
)
# Machines that wrote nothing, such as a job's head node. A version has four numbers too.
_ADDRESS = re.compile(
    r"(?i:(?:master[-_]addr|rdzv[-_]endpoint|coordinator[-_]address)[= ](?![\w.]*[,)(\[])"
    r"|(?:tcp|grpc)://|\[(?=[a-z][\w.-]*\]:\d{4}))(?P<name>\w[\w.-]*)"
    r"|(?<![\w.-])(?P<number>(?:10\.\d+|192\.168|172\.\d\d)(?:\.\d+){2}(?!\.?\w)"
    r"|\d+(?:\.\d+){3}(?=\]?:\d)|[23f][\da-f]{3}(?:::?[\da-f]{1,4}){3,7}\b)"
)
_THIS_MACHINE = {"localhost", "127.0.0.1", "0.0.0.0"}
# The format's own words, which must survive a user or a host of the same name.
_STRUCTURAL = {"kind", "plugin", "series", "writer", "device", "state", "action", "cause", "role"}
_KEYED_BY_HOST = "clocks_ahead_s"
_SHORTEST_USER, _SHORTEST_HOST = 3, 2


class Anonymiser:
    """It learns the users from `data`, which may have been recorded by someone else."""

    def __init__(self, data: Any, hosts: Iterable[str]) -> None:
        self._home = os.path.expanduser("~").rstrip("/\\")
        users = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")}
        with suppress(KeyError, OSError):
            users.add(getpass.getuser())
        addresses: set[str] = set()
        for text in set(_strings(data, set())):
            addresses.update(match["name"] or match["number"] for match in _ADDRESS.finditer(text))
            for pattern in (_HOME, _NAMED_AFTER_USER):
                users.update(match["user"] or "" for match in pattern.finditer(text))
        known = dict.fromkeys([*sorted(set(hosts) - {""}), *sorted(addresses - _THIS_MACHINE)])
        self._hosts = {host: f"host-{number}" for number, host in enumerate(known, 1)}
        short_hosts = {
            short: alias
            for host, alias in self._hosts.items()
            if not (short := host.partition(".")[0]).isdecimal()
        }
        self._aliases = dict.fromkeys(users - {""}, "USER") | short_hosts | self._hosts
        # A very short name is hidden only as a folder, since it is a word or a variable too.
        names = "|".join(
            re.escape(name)
            if len(name) >= (_SHORTEST_USER if name in users else _SHORTEST_HOST)
            else rf"(?<=[/\\]){re.escape(name)}"
            for name in sorted(self._aliases, key=len, reverse=True)
        )
        self._names = re.compile(rf"(?<![^\W_])(?:{names or '(?!)'})(?![^\W_])")
        # Snapshots share their frames among many entries, and the copy must too.
        self._copies: dict[object, tuple[Any, Any]] = {}

    def __call__(self, item: Any) -> Any:
        if not isinstance(item, str | dict | list | tuple):
            return item
        key = item if isinstance(item, str) else id(item)
        if key not in self._copies:
            self._copies[key] = item, self._copy(item)
        return self._copies[key][1]

    def _copy(self, item: Any) -> Any:
        if isinstance(item, str):
            return self._text(item)
        if isinstance(item, dict):
            return {self(k) if "/" in str(k) else k: self._field(k, v) for k, v in item.items()}
        return type(item)(map(self, item))

    def _field(self, key: object, value: Any) -> Any:
        if key == "host" and isinstance(value, str) and value in self._hosts:
            return self._hosts[value]
        if key == _KEYED_BY_HOST and isinstance(value, dict):
            return {self._field("host", host): each for host, each in value.items()}
        return value if key in _STRUCTURAL else self(value)

    def _text(self, text: str) -> str:
        text = _TELLTALE.sub(HIDDEN, hide_secrets(text))
        text = _ASSIGNED.sub(lambda m: f"{m[1] or m[3]}{m[2] or ''}{HIDDEN}{m[2] or ''}", text)
        if self._home:
            text = re.sub(rf"(?<![\w.~-]){re.escape(self._home)}(?![\w.-])", "~", text)
        return self._names.sub(lambda match: self._aliases[match[0]], _HOME.sub("~", text))


def _strings(item: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, dict | list | tuple) and id(item) not in seen:
        seen.add(id(item))
        for part in item.values() if isinstance(item, dict) else item:
            yield from _strings(part, seen)
