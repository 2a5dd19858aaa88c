"""For jobs whose leak is tested: on a busy machine they go on until the search has caught up."""

from stormlog._capture.recorder import active


def until_found(least):
    """At least so many steps, and then until a holder's line is known."""
    searches = active[-1]._escalator._follower._searches
    for step in range(4 * least):
        gains = (gain for search in list(searches.values()) for gain in search.gains)
        if step >= least and any(gain.location for gain in gains):
            return
        yield step


def until_traced(least):
    """At least so many steps, and then until a window of allocations has found their origin."""
    escalator = active[-1]._escalator
    for step in range(40 * least):
        if step >= least and escalator._searcher and escalator._searcher.windows.are_over:
            return
        yield step
