"""Which site the host's accounts give each part of the memory to."""

import os
from collections import Counter

import pytest

import stormlog
from stormlog._capture.trace.blocks import Blocks
from stormlog._capture.trace.credits import Credits, by_site
from stormlog._capture.trace.lines import LineShares
from stormlog._capture.trace.sites import Site, Sites
from stormlog.plugin import Location, PeakPart
from support import MIB, ROOT


def test_memory_goes_to_the_site_that_made_it(outcomes_of):
    # glibc's own threshold rises to this.
    threshold = str(32 * MIB)
    found, expected, shares = outcomes_of(
        "account_scenes.py", PYTHONPATH=str(ROOT / "tests"), MALLOC_MMAP_THRESHOLD_=threshold
    )
    assert found == expected
    assert shares == pytest.approx(dict.fromkeys(expected, 1), abs=0.001)


@pytest.mark.parametrize(
    ("caller", "line"), [("/site-packages/IPython/events.py", None), ("/home/job.py", 1)]
)
def test_a_sample_inside_stormlog_tells_only_the_users_line(caller, line):
    files = os.__file__, stormlog.__file__
    codes = [compile("work()", file, "exec").replace(co_name="open") for file in files]
    part = Sites(0).of(([*codes, compile("work()", caller, "exec")], [4, 4, 4])).part
    assert (part.location and part.location.line, part.operation, part.library) == (
        line,
        None,
        None,
    )


def test_the_columns_of_a_join_count_as_a_few_blocks():
    blocks, site = Blocks(), Site(PeakPart())
    spans = {(n * 32 * MIB, (n + 1) * 32 * MIB): 32 * MIB for n in range(20)}
    blocks.update(spans, 640 * MIB, site, Counter())
    assert blocks.of_the_largest() == 12 * 32 * MIB


def test_a_watched_loop_moves_no_whole_block_and_nothing_once_its_memory_has_gone():
    reading, keeping = (Location(file="job.py", line=line) for line in (4, 5))
    site, lines = Site(PeakPart(location=reading)), LineShares()
    lines._shares = {reading: {keeping: 1.0}}

    def line_of(**options):
        ((part, _),) = lines.corrected(Counter({site: 100 * MIB}), **options)[site]
        return part.location.line

    lines.forget_freed(Counter({site: 100 * MIB}))
    assert (line_of(), line_of(are_whole=True)) == (5, 4)
    lines.forget_freed(Counter({site: MIB}))
    assert line_of() == 4


def test_countless_sites_take_bounded_room_and_none_gets_anothers_bytes():
    credits = Credits("unknown")
    credits.move_to(10**9, "large")
    for site in range(5000):
        credits.move_to(10**9 + (site + 1) * 1000, site)
    sizes = by_site(credits.all)
    assert len(credits.all) <= 600
    assert sizes.pop("large") == 10**9
    assert sizes.total() == 5000 * 1000
    assert set(sizes.values()) - {sizes["unknown"]} == {1000}
