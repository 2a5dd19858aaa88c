"""A last check of all that is written, for the names that a job or a plugin gives on purpose.

Commands, messages, code and keys have been through `_model.redaction` by then.
"""

import re
from typing import Any

from stormlog._model.redaction.values import HIDDEN, VARIABLE_OF_SECRET, given
from stormlog._process.originals import os

_SHORTEST_SECRET = 6
# A URL's credentials, which may have any character, and its query.
_IN_URL = re.compile(r"(://)\S{1,2000}(?=@)"), re.compile(r"(://[^\s?]{1,2000}\?)\S+")
# The format's own words. SORT_KEY=series must not make a recording unreadable.
_STRUCTURAL = {"kind", "plugin", "series", "writer"}

# Kept, because a job may take a secret out of its environment and go on using it.
_known: set[str] = set()


def _secrets() -> list[str]:
    # A census relies on this look too.
    given()
    for name in filter(VARIABLE_OF_SECRET.search, list(os.environ)):
        if len(value := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            _known.update((value, repr(value)[1:-1]))
    return sorted(_known, key=len, reverse=True)


def hide_secrets(data: Any) -> Any:
    """Copy JSON data, without the values of secret variables and the credentials in URLs."""
    secrets = _secrets()

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            for secret in secrets:
                item = item.replace(secret, HIDDEN)
            for part in _IN_URL:
                # A template would import `re`, and the job may have a module of that name.
                item = part.sub(lambda match: match[1] + HIDDEN, item)
            return item
        if isinstance(item, dict):
            return {key: v if key in _STRUCTURAL else clean(v) for key, v in item.items()}
        if isinstance(item, list | tuple):
            return [clean(value) for value in item]
        return item

    return clean(data)
