"""Keep secrets out of recordings.

The environment is never stored, but its secrets also turn up in command lines and error messages.
"""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 6
_LONGEST_COMMAND = 1000

_WORDS = "token|secret|password|passwd|passphrase|pass|credentials?|auth|apikey|key|dsn"
_SECRET_NAME = re.compile(
    rf"(?:^|_)(?:{_WORDS}|authorization|cookie|webhook)(?:$|_)|(?:token|secret|password|_pwd|_pat)$",
    re.IGNORECASE,
)
NAME_OF_SECRET = rf"(?:[\w.-]*(?:[-_.]|(?-i:[a-z](?=[A-Z]))))?(?:{_WORDS})"
_SECRET_ARGUMENT = re.compile(NAME_OF_SECRET, re.IGNORECASE)
# Within one argument, which may be a whole shell command.
_SECRET_SETTING = re.compile(
    rf"""(?<![\w.-])({NAME_OF_SECRET}=|(?=-){NAME_OF_SECRET}\s+)("[^"]*"|'[^']*'|[^\s&]+)""",
    re.IGNORECASE,
)
_URL_SECRET = re.compile(
    rf"(://)[^/\s]+(?=@)|([?&](?:{NAME_OF_SECRET}|[\w-]*signature|sig)=)[^\s&'\"]+", re.IGNORECASE
)
# The format's own words. SORT_KEY=series must not make a recording unreadable.
_STRUCTURAL = {"kind", "plugin", "series", "writer"}

# Kept, because a job may take a secret out of its environment and go on using it.
_known: set[str] = set()


def _secrets() -> list[str]:
    for name in filter(_SECRET_NAME.search, list(os.environ)):
        if len(value := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            # An error's message often shows a value's repr.
            _known.update((value, repr(value)[1:-1]))
    return sorted(_known, key=len, reverse=True)


def hide_secrets(data: Any) -> Any:
    """Copy JSON data, without the values of secret variables and the credentials in URLs."""
    secrets = _secrets()

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            for secret in secrets:
                item = item.replace(secret, HIDDEN)
            return _URL_SECRET.sub(rf"\1\2{HIDDEN}", item)
        if isinstance(item, dict):
            return {key: v if key in _STRUCTURAL else clean(v) for key, v in item.items()}
        if isinstance(item, list | tuple):
            return [clean(value) for value in item]
        return item

    return clean(data)


def command_line(arguments: list[str]) -> str:
    """Join a command's words, hiding the values of `--api-key VALUE`, `HF_TOKEN=VALUE` and such."""
    shown = []
    for previous, argument in zip(["", *arguments], hide_secrets(arguments), strict=False):
        name, equals, _ = argument.partition("=")
        if previous.startswith("-") and _SECRET_ARGUMENT.fullmatch(previous):
            shown.append(HIDDEN)
        # After `sh -c`, what follows the first setting is the command and no part of its value.
        elif equals and _SECRET_ARGUMENT.fullmatch(name) and not re.fullmatch(r"-\w*c", previous):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown += _SECRET_SETTING.sub(rf"\1{HIDDEN}", argument).split()
    return " ".join(shown)[:_LONGEST_COMMAND]
