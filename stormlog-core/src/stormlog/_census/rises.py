"""A device's growth, as a search for its holder is told of it."""

import attrs

# A share of that growth.
EXPLAINED = 0.5


@attrs.frozen(kw_only=True)
class Rise:
    bytes_per_s: float
    # The part with no holder to look for: freed memory that the allocator keeps, or first writes.
    ownerless_per_s: float = 0.0
    # Since the last census. It is higher if a leak has just joined a slower start-up.
    recent_per_s: float = 0.0
    # It is all first writes, so nothing is allocated.
    only_fills: bool = False
    # How long a step takes, if they are counted.
    step_s: float = 0.0
    # A single step has shown it, which is worth only the cheapest look.
    is_tentative: bool = False

    @property
    def is_ownerless(self) -> bool:
        return self.ownerless_per_s >= EXPLAINED * self.bytes_per_s
