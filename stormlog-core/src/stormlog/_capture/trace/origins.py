"""Tell a census which site made the memory at an address."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from stormlog._capture.trace.accounts import Accounts
from stormlog._capture.trace.credits import by_site
from stormlog._capture.trace.sites import Site
from stormlog._census.safe_read import Rest
from stormlog._census.tracing import Shield
from stormlog._model.peak import PeakPart
from stormlog._process.host.pages import STRETCH_BYTES, count, stretches_in


class Origins:
    """The accounts as a census asks for them."""

    def __init__(self, accounts: Accounts) -> None:
        self._whole = accounts.mappings | {span: b.site for span, b in accounts.blocks.all.items()}
        self._accounts, self._spans = accounts, sorted(self._whole)
        self._of_pages = accounts.lines.corrected(by_site(accounts.own.all))
        self._of_wholes = accounts.lines.corrected(accounts.wholes(), are_whole=True)

    def parts(self) -> Iterable[PeakPart]:
        return self._accounts.parts()

    def latest_in(self, activity: str) -> PeakPart | None:
        return site.part if (site := self._accounts.busy.get(activity)) else None

    def watch_lines(self, shield: Shield, rest: Rest) -> None:
        self._accounts.lines.watch(shield, rest)

    def at(self, address: int, length: int) -> Iterator[tuple[PeakPart, float]]:
        sites: dict[Site, float] = defaultdict(float)
        index = bisect(self._spans, (address + 1,)) - 1
        if index >= 0 and address < self._spans[index][1]:
            sites[self._whole[self._spans[index]]] = 1
            corrected = self._of_wholes
        else:
            corrected = self._of_pages
            # A stretch is known by its first page.
            stretches = range(-(-address // STRETCH_BYTES), -(-(address + length) // STRETCH_BYTES))
            stretches = stretches or range(address // STRETCH_BYTES, stretches.stop)
            for shares in filter(None, map(self._by_stretch.get, stretches)):
                for site, share in shares.items():
                    sites[site] += share / len(stretches)
        for site, share in sites.items():
            yield from ((part, share * of_it) for part, of_it in corrected.get(site, ()))

    @cached_property
    def _by_stretch(self) -> dict[int, dict[Site, float]]:
        """The sites that have a share in each."""
        found: dict[int, dict[Site, float]] = defaultdict(lambda: defaultdict(float))
        for credit in self._accounts.own.all:
            weight = credit.bytes / max(count(credit.pages), 1)
            for stretch in stretches_in(credit.pages):
                found[stretch][credit.site] += weight
        for shares in found.values():
            total = sum(shares.values()) or 1
            shares.update({site: weight / total for site, weight in shares.items()})
        return found
