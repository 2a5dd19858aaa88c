"""Turn nodes of a census into holders, named as the user would write them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import attrs

from stormlog._census.census import GARBAGE, UNNAMED, Snapshot
from stormlog._census.compare import Suspect
from stormlog._census.layouts import ANY_ITEM, Step, Variable
from stormlog._census.parts import told
from stormlog._census.roots import RESULTS
from stormlog._census.tree import Node, Tally, add
from stormlog._model.observations import DeviceContents, Gain, Holder
from stormlog._model.records import HOST

_MOST_HOLDERS = 8
_VERY_MANY_ITEMS = 10_000
_CHAIN_REPEATS = 3
_DEEPEST_SPLIT = 4


def spell(steps: Sequence[Step]) -> str | None:
    """From the last variable of the user's on the way, since that is the name that they know."""
    if steps[0] in (GARBAGE, UNNAMED):
        return None
    variables = [index for index, step in enumerate(steps) if isinstance(step, Variable)]
    if not variables:
        return None
    start = variables[-1]
    variable = steps[start]
    assert isinstance(variable, Variable)
    name = variable.name + "".join(map(str, steps[start + 1 :])) + variable.scope
    # What to change is then the library's wrapper, or the exception that keeps the frame.
    by_the_way = not variable.is_users or ".__traceback__" in steps[:start]
    outer = spell(steps[:start]) if by_the_way and start else None
    return f"{name}, through {outer}" if outer else name


def is_users(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Variable) and step.is_users and step.name for step in steps)


def holder(node: Node, device: str, tally: Tally | None = None, name: str | None = None) -> Holder:
    figures = node.tally if tally is None else tally
    notes = node.notes

    def figure(field: str, where: str = device) -> int:
        return round(figures.get((where, field), 0))

    return Holder(
        name=name or spell([link.step for link in node.path]),
        type=node.type,
        is_users=is_users([link.step for link in node.path]),
        bytes=figure("bytes"),
        items=node.items,
        item_type=notes.item_type,
        most_items=notes.most_items,
        partial=node.is_partial,
        upper_bound=_may_count_twice(figures, device),
        arrays=figure("arrays"),
        array_bytes=figure("array_bytes"),
        visible_bytes=figure("visible_bytes"),
        graphs=figure("graphs", HOST),
        graph_nodes=figure("graph_nodes", HOST),
        saved_bytes=figure("saved_bytes"),
        opaque_objects=figure("opaque_objects"),
        opaque_type=notes.opaque_type,
        array_package=notes.array_package,
        garbage=node.path[0].step == GARBAGE,
        native=notes.native,
        waits_at=notes.waits_at,
    )


@attrs.frozen
class Group:
    """Suspects that differ only in an index or key, such as one list in each layer."""

    members: list[Suspect]
    steps: list[Step]

    @property
    def name(self) -> str | None:
        return spell(self.steps)

    @property
    def key(self) -> object:
        """The same from one census to the next, while the functions that name it come and go."""
        if len(self.members) == 1 and self.members[0].is_lasting and self.node.identity:
            return self.node.identity, self.node.type
        return self.name or (self.steps[0], self.node.path[0].identity)

    @property
    def is_placeable(self) -> bool:
        """Whether it is one thing that can be watched as it grows."""
        return bool(self.node.notes.shared) or self.steps[0] not in (GARBAGE, UNNAMED)

    @property
    def span_s(self) -> float:
        return self.members[0].span_s

    @property
    def node(self) -> Node:
        return self.members[0].node.path[len(self.steps) - 1]

    def rate(self, device: str) -> float:
        return sum(member.rate(device) for member in self.members)

    def gain(self, device: str, span_s: float) -> Gain:
        held: Tally = {}
        gained: Tally = {}
        nodes = {member.node.path[len(self.steps) - 1] for member in self.members}
        for node in nodes:
            add(held, node.tally)
        for member in self.members:
            add(gained, member.gained, span_s / member.span_s)
        whole = holder(self.node, device, held, self.name)
        if whole.items is not None:
            most = whole.most_items and whole.most_items * len(nodes)
            items = sum(node.items or 0 for node in nodes)
            # A kept `a + b + c` looks like a running total, and a model's outputs share one graph.
            graphs = min(whole.graphs, items) if gained.get(("", "items"), 0) > 0 else whole.graphs
            whole = attrs.evolve(whole, items=items, most_items=most, graphs=graphs)
        return Gain(
            holder=whole,
            bytes=round(gained.get((device, "bytes"), 0)),
            items=round(gained.get(("", "items"), 0)),
            arrays=round(gained.get((device, "arrays"), 0)),
            graph_nodes=round(gained.get((HOST, "graph_nodes"), 0)),
            opaque_objects=round(gained.get((device, "opaque_objects"), 0)),
        )


def grouped(suspects: Iterable[Suspect], device: str) -> list[Group]:
    """Fastest first."""
    families: dict[tuple[int, tuple[Step, ...]], list[Suspect]] = defaultdict(list)
    for suspect in sorted(suspects, key=lambda suspect: -suspect.rate(device)):
        steps = _before_any_chain(suspect.node.path)
        # Two containers that no name leads to are two holders.
        origin = 0 if steps[0] else suspect.node.path[0].identity
        families[origin, tuple(ANY_ITEM if _is_item(s) else s for s in steps)].append(suspect)
    groups = []
    for (_, pattern), members in families.items():
        # A much smaller sibling, such as the losses beside the logits, is no part of the fault.
        members = [m for m in members if m.rate(device) >= 0.1 * members[0].rate(device)]
        columns = zip(*([link.step for link in m.node.path] for m in members), strict=False)
        steps = [c[0] if len(set(c)) == 1 else p for p, c in zip(pattern, columns, strict=False)]
        groups.append(Group(members, steps))
    return sorted(groups, key=lambda group: -group.rate(device))


def _is_item(step: Step) -> bool:
    return isinstance(step, str) and step.startswith("[")


def _before_any_chain(path: list[Node]) -> list[Step]:
    """In `head.previous.previous.previous`, the holder is `head`."""
    if path[0].step in (GARBAGE, UNNAMED):
        return [path[0].step]
    links = [(node.type, node.step) for node in path]
    for index, link in enumerate(links):
        if links.count(link) >= (_CHAIN_REPEATS if link[1] else 2 * _CHAIN_REPEATS):
            # The head is the first of the class that the chain is made of.
            period = links.index(link, index + 1) - index
            classes = {cls for cls, _ in links[index : index + period]}
            return [node.step for node in path[: index + (path[index - 1].type not in classes)]]
    return [node.step for node in path]


def contents(snapshot: Snapshot, levels: dict[str, float]) -> tuple[DeviceContents, ...]:
    """What fills each device, accelerators first."""
    children: dict[Node | None, list[Node]] = defaultdict(list)
    for node in snapshot.nodes:
        children[node.parent].append(node)
    longest = max(snapshot.nodes, key=lambda node: node.items or 0)
    is_long = (longest.items or 0) >= _VERY_MANY_ITEMS
    listed = []
    for device in sorted({HOST, *snapshot.roles}, key=lambda name: (name == HOST, name)):
        parts = [
            part for root in children[snapshot.nodes[0]] for part in _parts(root, device, children)
        ]
        parts.sort(key=lambda node: -_bytes(node, device))
        least = 0.002 * _bytes(snapshot.nodes[0], device)
        holders = [holder(n, device) for n in parts[:_MOST_HOLDERS] if _bytes(n, device) > least]
        names = {node: spell([link.step for link in node.path]) for node in parts}
        found = told(snapshot.found, device, partial(_holder_among, names))
        listed.append(
            DeviceContents(
                device=device,
                used_bytes=int(levels[device]) if device in levels else None,
                roles=snapshot.roles.get(device, {}),
                holders=tuple(holders),
                longest=holder(longest, HOST) if device == HOST and is_long else None,
                partial=snapshot.is_cut,
                upper_bound=_may_count_twice(snapshot.nodes[0].tally, device),
                parts=tuple(part for part, _ in found),
                traced_as=tuple(key for _, key in found),
            )
        )
    return tuple(listed)


def _holder_among(names: Mapping[Node, str | None], node: Node, users_only: bool) -> str | None:
    """The name that the list of holders has for it, or else its variable."""
    if users_only and not is_users([link.step for link in node.path]):
        return None
    named = (names[link] for link in node.path if link in names)
    return next(named, None) or (spell([node.path[0].step]) if node.path else None)


def _may_count_twice(tally: Tally, device: str) -> bool:
    return tally.get((device, "possible_aliases"), 0) > 0 and tally.get((device, "arrays"), 0) > 1


def _bytes(node: Node, device: str) -> float:
    return node.tally.get((device, "bytes"), 0)


def _parts(
    node: Node, device: str, children: dict[Node | None, list[Node]], depth: int = 0
) -> list[Node]:
    """`trainer.model` and `trainer.history` say more than `trainer`, but a model stays whole."""
    size = _bytes(node, device)
    is_model = node.tally.get((device, "model_bytes"), 0) >= 0.9 * size
    heavy = [child for child in children[node] if _bytes(child, device) >= 0.05 * size]
    splits = not (is_model or node.is_array or node.items is not None or depth >= _DEEPEST_SPLIT)
    # The key of a notebook's result is the number of its cell.
    splits |= node.step == RESULTS
    if not splits or sum(_bytes(child, device) for child in heavy) < 0.8 * size:
        return [node]
    return [part for child in heavy for part in _parts(child, device, children, depth + 1)]
