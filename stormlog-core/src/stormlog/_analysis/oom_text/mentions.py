"""Tell talk about an out-of-memory error from the error itself, by the words around it.

Anything may stand before a real message, so it counts unless there is a sign against it.
"""

import re
from collections.abc import Sequence

# In lines and characters: how far the words around a message are looked at.
_ABOVE, _BESIDE = 12, 400

_CODE = re.compile(
    # A comment, but neither a step of `docker build` nor a progress bar.
    r"""^(?:#+(?![\d#>|])|//|/\*|<!--|\"\"\"|''')|[^\s#|] (?: +#|# (?!\d))"""
    # A statement, also from a diff, a shell's trace or grep.
    r"""|^(?:\S+\.\w+:\d+:|[-+]+|-*>|\d+ )?\s*(?:"""
    r"""(?:raise|except|assert|throw|return|elif|if|echo|printf)\s"""
    r"""(?:[^"'(]*["'(]|[\w. ]*$)"""
    r"""|(?:with )?[\w.]+(?<!Error)(?<!Exception)\((?:[\w.]+, |\w+=)*[rfb]?["']"""
    r"""|(?!details)[\w.]+ = [\w.(\[{]*["'])"""
    r"|\bcatch ?\(|\be?grep\s"
)
_OPTION = re.compile(r"\s*--?[A-Za-z][\w-]*(?:[ =,]|$)")
# With no white space, since a terminal may break it anywhere. It ends where the message begins.
_INTRODUCTION = re.compile(
    r"(?:(?:if|when|whenever|should|incase)(?:you|users?)"
    r"(?:ever|still|keep|are|'re|do|then)*(?:see|get|hit|encounter|runinto|face|receive|have)"
    r"(?:t?ing|s)?|(?:if|incase|when)(?:it|this|training|(?:the|your)(?:job|run))"
    r"(?:fails|crashes|dies|stops)with"
    r"|you(?:may|might|will|could|would)(?:see|get|hit|encounter|runinto)"
    r"|to(?:avoid|prevent|workaround)|e\.g\.|forexample|example:|hint:|tip:)"
    r"(?:an?|the|this|following|errors?|messages?|something|like|suchas|below|oneofthese)*"
    r"(?:```[a-z]{0,7}?|[^\w.!])*(?:(?:torch\.(?:cuda\.)?)?(?:runtime|outofmemory)error:?)?$"
)
_LABEL = re.compile(
    r"(?:^|\s)\W{0,2}(?:hints?|tips?|note|help|usage|faq|todo|fixme|advice|suggestion|troubleshooting"
    r"|known issues?|symptoms?|q)\W{0,2}[:\]]",
    re.IGNORECASE,
)
_TALK_BEFORE = re.compile(
    r"(?<![^\s(])(?:(?:if|unless|in case|whenever|when you|should you|how to|such as|instead of"
    r"|(?:avoid|prevent)(?:s|ing)?|fix(?:es|ed|ing)?|risks?|guards? against|(?:watch|check|look"
    r"|search|scan|monitor)(?:ing)?(?: \w+)? for|(?:retry|retries|restart|requeue)s? on"
    r"|(?:may|might|can|could|will|would)(?: \w+)? (?:cause|lead|result|raise|throw|trigger|see"
    r"|get|hit|run|encounter|crash|fail|retry|catch))(?=[\s:,]|$)"
    r"|(?:no|(?<!process )(?<!rank )0|without|never|(?<!could )not)"
    r"(?: an?| any| been| hit| seen| saw| got)? \W?(?:\w+ )?$"
    r"|\W{0,2}\w*(?:retry|ignore|pattern|keyword|marker)\w*\W{0,2}\s?[:=]\s*[\[(\"'])",
    re.IGNORECASE,
)
# Docs name an error in a code span, and so does someone who tells of getting it.
_CODE_SPAN = re.compile(r"(?<![`\w])`[\w.: ]*$")
_HAPPENED = re.compile(r"\b(?:I|we|got|failed|crashed|died)\b")
_TALK_AFTER = re.compile(
    r"^[\"'`*]*(?:\?|\s?[:=]\s?(?:0|none|no)\s*(?:$|[,;}])|\S*\] PASSED"
    r"|:? (?:if|when (?:you|the|there)|raised (?:if|when)|means|usually|typically|often"
    r"|(?:errors? )?(?:can|may|might|(?:is|are) (?:raised|thrown|common|usually|often)))\b)",
    re.IGNORECASE,
)


def is_mention(lines: Sequence[str], line: int, begin: int, end: int, has_figures: bool) -> bool:
    """The message's first words stand in `lines[line][begin:end]`."""
    above = [other[:_BESIDE] for other in lines[max(line - _ABOVE, 0) : line]]
    text = lines[line]
    start, before = text[: min(begin, _BESIDE)], text[max(begin - _BESIDE, 0) : begin]
    squeezed = "".join("".join([*above[-4:], before]).lower().split())[-_BESIDE:]
    if _CODE.search(start.lstrip()) or _INTRODUCTION.search(squeezed) or _is_help([*above, start]):
        return True
    # Talk seldom quotes figures, and a job that reports its failure may use any words.
    if has_figures:
        return False
    sentence = re.split(r"[.!;] ", before)[-1]
    if _CODE_SPAN.search(sentence) and not _HAPPENED.search(sentence):
        return True
    talk = _LABEL.search(sentence) or _LABEL.match(start) or _TALK_BEFORE.search(sentence)
    return bool(talk or _TALK_AFTER.match(text[end : end + _BESIDE]))


def _is_help(lines: list[str]) -> bool:
    """Whether the last line describes an option, on the option's line or indented below it."""
    depth = _depth(lines[-1])
    owner = next((text for text in lines[::-1] if _depth(text) < depth), "")
    return bool(_OPTION.match(lines[-1]) or _OPTION.match(owner))


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())
