"""Count arrays and autograd graphs into a tree, each buffer once."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import attrs

from stormlog._escalation.layouts import Layout
from stormlog._escalation.tree import Extent, Tree, add
from stormlog._inspectors import Buffer, Contents, GraphNode, Inspector, Role
from stormlog._records import HOST

_LONGEST_BASE_CHAIN = 8
_NOTHING = Contents(referents={})


class Arrays:
    def __init__(
        self,
        tree: Tree,
        layout_of: Callable[[object], Layout],
        failed: Callable[[Inspector, Exception], None],
        secure: Callable[[], None],
    ) -> None:
        self._tree, self._layout_of, self._failed = tree, layout_of, failed
        self._secure = secure
        self._sizes: dict[str, dict[Hashable, int]] = {}
        self._roles: dict[str, dict[Hashable, Role]] = {}
        self.graph_orders: set[int] = set()

    def read(self, obj: object, layout: Layout) -> Contents:
        if layout.read is None or layout.inspector is None:
            return _NOTHING
        self._secure()
        try:
            return layout.read(obj)
        except Exception as error:  # noqa: BLE001 - a plugin's code
            self._failed(layout.inspector, error)
            return _NOTHING

    def graph_node(self, inspector: Inspector, node: object) -> GraphNode:
        self._secure()
        try:
            return inspector.graph_node(node)
        except Exception as error:  # noqa: BLE001 - a plugin's code
            self._failed(inspector, error)
            return GraphNode(order=None)

    def count(self, contents: Contents, node: int, role: Role | None) -> None:
        tree = self._tree
        for buffer in contents.buffers if contents.base is None else self._borrowed(contents):
            visible = buffer.size_bytes if buffer.visible_bytes is None else buffer.visible_bytes
            tree.count(node, buffer.device, "arrays")
            tree.count(node, buffer.device, "visible_bytes", min(visible, buffer.size_bytes))
            self._claim(buffer, node, "array_bytes", buffer.role or role)
        if contents.native:
            tree.note(node).native = contents.native

    def _borrowed(self, contents: Contents) -> Sequence[Buffer]:
        own = buffers = contents.buffers
        for _ in range(_LONGEST_BASE_CHAIN):
            if contents.base is None or not (layout := self._layout_of(contents.base)).read:
                break
            contents = self.read(contents.base, layout)
            buffers = contents.buffers
        shown = sum(b.size_bytes if b.visible_bytes is None else b.visible_bytes for b in own)
        return [attrs.evolve(buffer, visible_bytes=shown) for buffer in buffers]

    def _claim(self, buffer: Buffer, node: int, field: str, role: Role | None) -> None:
        device, tree = buffer.device, self._tree
        sizes = self._sizes.setdefault(device, {})
        if buffer.address not in sizes:
            sizes[buffer.address] = buffer.size_bytes
            tree.count(node, device, "bytes", buffer.size_bytes)
            tree.count(node, device, field, buffer.size_bytes)
            if role in ("parameters", "gradients"):
                tree.count(node, device, "model_bytes", buffer.size_bytes)
            if role:
                self._roles.setdefault(device, {})[buffer.address] = role
        # A weight that was first met through an alias is still a weight.
        elif buffer.role in ("parameters", "gradients"):
            self._roles.setdefault(device, {})[buffer.address] = buffer.role

    def count_graph(
        self, inspector: Inspector, root: object, node: int, most_nodes: int
    ) -> Iterator[None]:
        """Count the part of a graph that nothing has claimed yet, newest nodes first."""
        tree, orders = self._tree, self.graph_orders
        before, counted, newest, oldest = tree.own_tally(node), 0, 0, 0
        # A running total is a chain of nodes of one class, each with one step's graph beside it.
        queue, link = [(root, True)], type(root)
        del root
        while queue and counted < most_nodes:
            current, on_chain = queue.pop()
            found = self.graph_node(inspector, current)
            if found.order in orders:
                continue
            for buffer in found.buffers:
                self._claim(buffer, node, "saved_bytes", buffer.role or "activations")
            if found.order is None:
                continue
            orders.add(found.order)
            newest, oldest = max(newest, found.order), min(oldest or found.order, found.order)
            counted += 1
            tree.count(node, HOST, "graph_nodes")
            if on_chain:
                tree.count(node, HOST, "graphs")
            for source in found.inputs:
                continues = on_chain and type(source) is link
                on_chain &= not continues
                queue.append((source, continues))
            if not counted % 64:
                yield
        if queue and newest > oldest and not tree.note(node).extent:
            measured = add(tree.own_tally(node), before, -1)
            tree.note(node).extent = Extent(
                units=newest, per_unit=add({}, measured, 1 / (newest - oldest))
            )

    def by_role(self) -> dict[str, dict[str, int]]:
        """Each device's bytes in arrays."""
        totals: dict[str, dict[str, int]] = {}
        for device, sizes in self._sizes.items():
            roles, total = self._roles.get(device, {}), totals.setdefault(device, {})
            for address, size in sizes.items():
                role = roles.get(address, "other")
                total[role] = total.get(role, 0) + size
        return totals
