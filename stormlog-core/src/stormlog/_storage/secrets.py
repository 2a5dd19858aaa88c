"""Keep secrets out of recordings.

The environment is never stored, but its secrets also turn up in command lines and error messages.
"""

import os
import re
from typing import Any

_HIDDEN = "<hidden>"
_SHORTEST_SECRET = 6

_WORDS = "token|secret|password|passwd|passphrase|pass|credentials?|auth|apikey|key|dsn"
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})(?:$|_)|(?:token|secret|password)$", re.IGNORECASE)
_SECRET_ARGUMENT = re.compile(rf"(?:^|[-_.])(?:{_WORDS})$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")


def hide_secrets(data: Any) -> Any:
    """Copy JSON data, without the values of secret variables and the credentials in URLs."""
    secrets = [
        value
        for name, value in list(os.environ.items())
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name)
    ]
    secrets.sort(key=len, reverse=True)

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            for secret in secrets:
                item = item.replace(secret, _HIDDEN)
            return _URL_PASSWORD.sub(_HIDDEN, item)
        if isinstance(item, dict):
            return {key: clean(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [clean(value) for value in item]
        return item

    return clean(data)


def command_line(arguments: list[str]) -> str:
    """Join a command's words, hiding the values of `--api-key VALUE`, `HF_TOKEN=VALUE` and such."""
    words = [word for argument in arguments for word in argument.split()]
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if equals and _SECRET_ARGUMENT.search(name):
            shown.append(f"{name}={_HIDDEN}")
        elif previous.startswith("-") and _SECRET_ARGUMENT.search(previous):
            shown.append(_HIDDEN)
        else:
            shown.append(word)
    return " ".join(shown)[:1000]
