"""Set aside findings that the user knows of, so that `--fail-on` still catches new ones."""

import os
import re
from collections.abc import Iterable

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.records import Finding

VARIABLE = "STORMLOG_ACCEPT"
_FIELDS: tuple[str, ...] = ("holder", "kind", "cause", "subject")


@attrs.frozen
class Rule:
    """`PATTERN` or `FIELD=PATTERN`. Only `*` is special, since holders are full of brackets."""

    text: str
    fields: tuple[str, ...]
    pattern: re.Pattern[str]

    def matches(self, finding: Finding) -> bool:
        # To accept a holder's growth is not to accept the failure that it leads to.
        fields = [name for name in self.fields if (name, finding.kind) != ("holder", "oom")]
        values = [getattr(finding, field) or "" for field in fields]
        if "holder" in fields:
            # "history" is enough for "history in train()".
            values.append(re.split(" in |, ", finding.holder or "")[0])
        return any(value and self.pattern.fullmatch(value) for value in values)


def rules(texts: Iterable[str] | str) -> list[Rule]:
    given = [texts] if isinstance(texts, str) else list(texts)
    return [*map(_rule, given), *map(_rule, filter(None, os.getenv(VARIABLE, "").split(";")))]


def _rule(text: str) -> Rule:
    fields, pattern = _FIELDS, text.strip()
    if match := re.fullmatch(r"(\w+)=(.*)", pattern):
        if match[1] not in _FIELDS:
            raise StormlogError(f"Cannot accept {text!r}: the fields are {', '.join(_FIELDS)}.")
        fields, pattern = (match[1],), match[2]
    if not pattern:
        raise StormlogError(f"Cannot accept {text!r}: name a holder, kind, cause or subject.")
    return Rule(text, fields, re.compile(".*".join(map(re.escape, pattern.split("*")))))


def applied(finding: Finding, accepted: Iterable[Rule]) -> Finding:
    if any(rule.matches(finding) for rule in accepted):
        return attrs.evolve(finding, severity="info", accepted=True)
    return finding
