"""Search for what grows while a function is called, and judge what the search finds."""

import time

from stormlog._analysis.leak import explanations, native
from stormlog._analysis.leak.explanations import Explanation
from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census import naming
from stormlog._census.census import Surveyor
from stormlog._census.naming import Group
from stormlog._census.search import Searcher
from stormlog._model.observations import Search
from stormlog._plugins.discovery import discover
from stormlog._process import free_threading

# Where pytest keeps what a test logs and prints.
_CAPTURES = ("LogCaptureHandler", "CaptureIO", "TeeCaptureIO")


def new_searcher() -> Searcher:
    # An object that a plugin fails on is left out, and still shows in the process's figures.
    inspectors = list(inspectors_of(discover()))
    surveyor = Surveyor(
        inspectors=inspectors, failed=lambda *fault: None, job_waits=True, seeks_garbage=False
    )
    searcher = Searcher(surveyor, time.sleep, lambda event: None)
    searcher.is_wide = True
    return searcher


def growing_holders(searcher: Searcher, device: str) -> tuple[list[Group], list[Group]]:
    """Those that may leak, and those that declare a greatest length or are pytest's own."""
    suspects = (s for s in searcher.comparison.suspects(device) if s.is_confirmed)
    groups = naming.grouped(suspects, device)
    logs = [g for g in groups if any(node.type in _CAPTURES for node in g.node.path)]
    leaking: list[Group] = []
    harmless: list[Group] = []
    for group in groups:
        gain = group.gain(device, group.span_s)
        # The log's StringIO keeps its lines in a list that no name leads to.
        are_lines = bool(logs) and not group.name and gain.holder.item_type == "str"
        is_pytests = group in logs or are_lines or gain.holder.item_type == "WarningMessage"
        (harmless if is_pytests or gain.most_bytes is not None else leaking).append(group)
    return leaking, harmless


def is_sure(searcher: Searcher, group: Group, device: str) -> bool:
    """Among the libraries' objects, something always happens to grow for a moment."""
    searcher.facts.find_name(group)
    gain = searcher.facts.gain(group, device, group.span_s)
    is_longer = group.members[0].is_lasting and gain.items > 0
    return gain.holder.is_users or bool(gain.holder.name and is_longer)


def without_holder(searcher: Searcher, device: str) -> Explanation:
    """What to say of growth that no holder explains."""
    if free_threading.IS_FREE_THREADED:
        return explanations.of_unknown(None, free_threading.REASON, had_recorder=True)
    latest = searcher.comparison.latest
    if latest and latest.is_wide and not latest.is_cut:
        return native.of_native_code()
    partial = Search(device=device, no_copy=latest.no_copy if latest else None)
    return explanations.of_unknown(partial, None, had_recorder=True)
