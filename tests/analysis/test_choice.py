"""Which of several searches or censuses a report believes, and when the next is due."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import stormlog
from stormlog._capture.escalation.follower import GrowthFollower
from stormlog._capture.escalation.recent import RecentCensuses
from stormlog._capture.escalation.schedule import SearchSchedule
from stormlog._model.observations import Census, DeviceContents, Gain, Holder, Search
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB

SECONDS = np.arange(500)


def report_of(tmp_path, mib, *events):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("rss_bytes"), (int(each * MIB) for each in mib), interval_s=1)
    for event in events:
        builder.event(event)
    return stormlog.analyze(builder.finish())


@pytest.mark.parametrize(("wide_s", "cause"), [(300, "native"), (100, "unknown")])
def test_a_wide_search_speaks_for_a_growth_only_if_it_saw_most_of_it(tmp_path, wide_s, cause):
    wide = Search(time_s=wide_s, device="host", is_wide=True, is_complete=True)
    begun_anew = Search(time_s=490, device="host", is_complete=True)
    (leak,) = report_of(tmp_path, 1000 + 4 * SECONDS, wide, begun_anew).findings
    assert leak.cause == cause


@pytest.mark.parametrize("mib_per_s", [4, 25])
def test_what_an_evaluation_gathers_and_frees_is_not_the_holder(tmp_path, mib_per_s):
    def search(time_s, name, rate):
        gain = Gain(
            holder=Holder(name=name, type="list", bytes=MIB), bytes=10 * rate * MIB, items=9
        )
        return Search(time_s=time_s, device="host", span_s=10, gains=(gain,))

    evaluates = (SECONDS >= 300) & (SECONDS < 320)
    mib = 1000 + 4 * np.cumsum(~evaluates) + mib_per_s * np.cumsum(evaluates) * evaluates
    searches = search(200, "history", 4), search(318, "outputs", mib_per_s)
    assert [leak.holder for leak in report_of(tmp_path, mib, *searches).findings] == ["history"]


def test_a_later_census_is_shown_only_if_it_is_about_as_full_as_the_fullest(tmp_path):
    def census(time_s):
        used = (1000 - 8 * time_s) * MIB
        contents = DeviceContents(device="host", used_bytes=used, roles={}, holders=())
        return Census(time_s=time_s, devices=(contents,))

    (peak,) = report_of(tmp_path, [1000] * 50, *map(census, range(30))).at_peak
    assert peak.contents.used_bytes == 992 * MIB


@pytest.mark.parametrize("leak_s", range(200, 300, 19))
def test_a_leak_after_a_long_start_up_gets_its_censuses_in_quick_succession(leak_s):
    follower, begun_s = GrowthFollower(None), []
    schedule = SearchSchedule(follower)
    searcher = SimpleNamespace(is_curious=False, is_settled=False, waited_s=0)
    for now_s in np.arange(0, leak_s + 30, 0.1).tolist():
        level = (now_s + 10 * max(now_s - leak_s, 0)) * MIB
        growing = follower.observe(now_s, {}, {"host": level}, steps=0, importing=False)
        if schedule.has_quickened(now_s, growing):
            schedule.restart(now_s)
        if growing and schedule.is_due(now_s):
            schedule.begin(now_s, growing)
            schedule.end(now_s, searcher)
            begun_s.append(now_s)
    since_s = [each for each in begun_s if each > leak_s]
    assert min(third - first for first, third in zip(since_s, since_s[2:], strict=False)) < 1


def test_a_search_begins_from_one_census_of_each_earlier_step_of_its_growth():
    recent, now_s = RecentCensuses(), time.monotonic()
    for age_s in (4000, 3000, 2000, 1999.5, 1000):
        recent.add(SimpleNamespace(time_s=now_s - age_s, age_s=age_s))
    assert [each.age_s for each in recent.within(9000)] == [3000, 2000, 1000]
    assert [each.age_s for each in recent.within(2900)] == [2000, 1000]
