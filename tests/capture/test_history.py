"""A reading's recent past."""

import pytest

from stormlog._capture.escalation.history import History


def test_a_rate_that_is_asked_for_at_each_sample_keeps_up_with_the_readings():
    asked, unasked = History(), History()
    for tick in range(600):
        for history in (asked, unasked):
            history.add(tick / 10, max(tick - 300, 0) * 100)
        asked.rate(20.0)
    assert asked.rate(20.0) == unasked.rate(20.0) > 0
    assert asked.rate(40.0) == pytest.approx(1000)
