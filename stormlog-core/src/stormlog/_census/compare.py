"""Follow each name through successive censuses, and pick out those that keep gaining."""

from collections import defaultdict
from collections.abc import Iterator

import attrs

from stormlog._census.census import Clues, Lengths, Snapshot
from stormlog._census.layouts import Step
from stormlog._census.tree import Node, Tally, add, weight

_MOST_CHANGES = 4
_ITEMS = ("", "items")


@attrs.frozen(kw_only=True)
class Change:
    """What a node gained itself between two censuses, apart from the names below it."""

    span_s: float
    tally: Tally
    same_object: bool


@attrs.frozen(kw_only=True)
class Suspect:
    node: Node
    span_s: float
    # The last part of that span, in which it gained nothing.
    idle_s: float
    gained: Tally
    # It gained in several intervals, or is one container that became longer.
    is_confirmed: bool
    # It did both.
    is_certain: bool
    is_lasting: bool

    @property
    def gained_items(self) -> int:
        return round(self.gained.get(_ITEMS, 0))

    def rate(self, device: str) -> float:
        return weight(self.gained, device) / self.span_s


class Comparison:
    """Only the latest census is kept, with each node's last few changes."""

    def __init__(self) -> None:
        self.latest: Snapshot | None = None
        # Between the last two censuses.
        self.span_s = self.python_blocks_per_s = 0.0
        self.model_bytes_per_s: dict[str, float] = {}
        # The names that the last census but one did not have, and whose gain is unknown.
        self.newcomers: list[Node] = []
        self._changes: dict[Node, list[Change]] = {}
        self._carriers: set[tuple[Step, ...]] = set()

    @property
    def clues(self) -> Clues:
        nodes, lengths = (self.latest.nodes, self.latest.lengths) if self.latest else ([], None)
        orders = {order for node in nodes if (order := node.notes.graph_order)}
        return Clues(carriers=self._carriers, graph_orders=orders, lengths=lengths or Lengths())

    def add(self, snapshot: Snapshot) -> None:
        earlier, self.latest = self.latest, snapshot
        if earlier is None:
            return
        self.span_s = snapshot.time_s - earlier.time_s
        self.python_blocks_per_s = (snapshot.python_blocks - earlier.python_blocks) / self.span_s
        self.model_bytes_per_s = {
            device: (_model_bytes(roles) - _model_bytes(earlier.roles.get(device, {})))
            / self.span_s
            for device, roles in snapshot.roles.items()
        }
        matches = _matches(earlier.nodes, snapshot.nodes)
        self.newcomers = [node for node in snapshot.nodes if node not in matches]
        own: dict[Node, Tally] = defaultdict(dict)
        for node, before in matches.items():
            gained = add(dict(node.tally), before.tally, -1)
            add(own[node], gained)
            if node.parent:
                add(own[node.parent], gained, -1)
        changes = {}
        for node, before in matches.items():
            is_whole = node.per_item is None and before.per_item is None
            tally = own[node] if is_whole else _by_its_new_items(node, before)
            tally[_ITEMS] = (node.items or 0) - (before.items or 0)
            change = Change(
                span_s=self.span_s,
                tally={key: value for key, value in tally.items() if value},
                same_object=node.identity == before.identity and not node.is_array,
            )
            changes[node] = [*self._changes.get(before, ()), change][-_MOST_CHANGES:]
            order = before.notes.graph_order
            if order in snapshot.graph_orders and order != node.notes.graph_order:
                self._carriers.add(tuple(link.step for link in node.path))
        for node in self.newcomers:
            # Its new items are taken to be like the rest, which saves waiting for another census.
            if node.items and (items := node.items - (node.notes.earlier_items or node.items)):
                per_item = node.per_item or add({}, node.tally, 1 / node.items)
                tally = add({_ITEMS: items}, per_item, items)
                changes[node] = [Change(span_s=self.span_s, tally=tally, same_object=True)]
        self.newcomers = [node for node in self.newcomers if node not in changes]
        self._changes = changes

    def is_lasting(self, node: Node) -> bool:
        """Whether the name led to the same object in every census."""
        changes = self._changes.get(node)
        return bool(changes) and all(change.same_object for change in changes or ())

    def suspects(self, device: str) -> Iterator[Suspect]:
        for node, changes in self._changes.items():
            gains = [weight(change.tally, device) for change in changes]
            total = sum(gains)
            # A step's temporaries come and go, but a leak gives nothing back.
            if not node.parent or total <= 0 or min(gains) < -0.2 * total or max(gains[-2:]) <= 0:
                continue
            gained: Tally = {}
            for change in changes:
                add(gained, change.tally)
            lengthened = self.is_lasting(node) and gained.get(_ITEMS, 0) > 0
            repeated = len(gains) > 1 and sorted(gains)[-2] >= 0.1 * total
            span_s = sum(change.span_s for change in changes)
            # Two censuses in quick succession show nothing between them.
            if repeated or changes[-1].span_s > 0.8 * span_s:
                confirmed = repeated or lengthened
                yield Suspect(
                    node=node,
                    span_s=span_s,
                    idle_s=0 if gains[-1] > 0 else changes[-1].span_s,
                    gained=gained,
                    is_confirmed=confirmed,
                    is_certain=repeated and lengthened,
                    is_lasting=self.is_lasting(node),
                )


def _model_bytes(roles: dict[str, int]) -> int:
    return sum(roles.get(role, 0) for role in ("parameters", "gradients", "optimizer state"))


def _matches(earlier: list[Node], later: list[Node]) -> dict[Node, Node]:
    """By identity, since the shortest name of an object changes as functions come and go.

    Failing that, by name, since a name can be given a larger object each time.
    """
    by_identity = {(n.identity, n.type): n for n in earlier if n.identity and not n.is_array}
    by_name = {(node.parent, node.step): node for node in reversed(earlier) if node.step}
    matches = {later[0]: earlier[0]}
    for node in later[1:]:
        match = None if node.is_array else by_identity.get((node.identity, node.type))
        if match is None and node.parent in matches:
            match = by_name.get((matches[node.parent], node.step))
        if match:
            matches[node] = match
    return matches


def _by_its_new_items(node: Node, before: Node) -> Tally:
    """Of what was measured in part, the figures differ by how far each walk came."""
    per_item = node.per_item or before.per_item or {}
    return add({}, per_item, (node.items or 0) - (before.items or 0))
