"""Count arrays and autograd graphs into a tree, each buffer once."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import attrs

from stormlog._census.layouts import Layout, Layouts, module_of
from stormlog._census.tree import Tree
from stormlog._model.events import Settings
from stormlog._model.inspectors import Buffer, Contents, GraphNode, Inspector, Role
from stormlog._model.records import HOST

_LONGEST_BASE_CHAIN = 8
# Any job saves some small arrays on the host, such as the states of random generators.
_LEAST_OFFLOADED_BYTES, _LEAST_OFFLOADED_SHARE = 64 * 1024, 0.1


class Arrays:
    def __init__(self, tree: Tree, layouts: Layouts, seen: set[int]) -> None:
        """`seen` has the ids of the objects that the walk has counted."""
        self._tree, self._layouts, self._seen = tree, layouts, seen
        self._sizes: dict[str, dict[Hashable, int]] = {}
        self._roles: dict[str, dict[Hashable, Role]] = {}
        # The node that claimed each buffer which has no role.
        self._claimants: dict[str, dict[Hashable, int]] = {}
        # Each buffer, and the node that claimed it.
        self._claims: list[tuple[Buffer, int]] = []
        self._store_ids: set[int] = set()
        self._offloaded_bytes = 0
        self.graph_orders: set[int] = set()
        self.techniques: set[str | Settings] = set()
        # By node, the Python objects that its graphs keep, which the walk has yet to measure.
        self.kept: dict[int, list[object]] = {}
        # The walk is measuring those.
        self.is_inside_graphs = False

    def graph_node(self, inspector: Inspector, node: object) -> GraphNode:
        found = self._layouts.faults.ask(inspector, GraphNode, inspector.graph_node, node)
        return found or GraphNode(order=None)

    def count(self, contents: Contents, layout: Layout, node: int) -> list[object]:
        """Returns its parts, unless they came with a buffer that has been counted before."""
        tree, is_new = self._tree, not contents.buffers
        role = tree.roles[node] or layout.role
        for buffer in contents.buffers if contents.base is None else self._borrowed(contents):
            if self.is_inside_graphs:
                is_new |= self._claim_saved(buffer, node)
                continue
            visible = buffer.size_bytes if buffer.visible_bytes is None else buffer.visible_bytes
            tree.count(node, buffer.device, "arrays")
            tree.count(node, buffer.device, "visible_bytes", min(visible, buffer.size_bytes))
            is_new |= self._claim(buffer, node, "array_bytes", buffer.role or role)
        parts: list[object] = []
        if is_new:
            parts = self._layouts.faults.ask(layout.inspector, list, list, contents.parts) or []
        if parts or contents.buffers:
            # The first is the outermost, such as a frame of NumPy's and Arrow's arrays.
            notes = tree.note(node)
            notes.array_package = notes.array_package or module_of(layout.cls).partition(".")[0]
        if contents.native:
            tree.note(node).native = contents.native
        return parts

    def _borrowed(self, contents: Contents) -> Sequence[Buffer]:
        own = buffers = contents.buffers
        for _ in range(_LONGEST_BASE_CHAIN):
            if contents.base is None or not (layout := self._layouts.of(contents.base)).read:
                break
            contents = layout.contents(contents.base)
            buffers = contents.buffers
        if type(contents.base) is bytes or type(contents.base) is bytearray:
            buffers = [self._whole(contents.base)]
        shown = sum(b.size_bytes if b.visible_bytes is None else b.visible_bytes for b in own)
        return [attrs.evolve(buffer, visible_bytes=shown) for buffer in buffers]

    def _whole(self, owner: bytes | bytearray) -> Buffer:
        """It counts once, by itself or through a view, whichever the walk meets first."""
        if id(owner) in self._seen:
            self._sizes.setdefault(HOST, {}).setdefault(id(owner), len(owner))
        self._seen.add(id(owner))
        return Buffer(device=HOST, address=id(owner), size_bytes=len(owner))

    def _claim(self, buffer: Buffer, node: int, field: str, role: Role | None) -> bool:
        device, tree = buffer.device, self._tree
        sizes = self._sizes.setdefault(device, {})
        if is_new := buffer.address not in sizes:
            sizes[buffer.address] = buffer.size_bytes
            self._claims.append((buffer, node))
            tree.count(node, device, "bytes", buffer.size_bytes)
            tree.count(node, device, field, buffer.size_bytes)
            if buffer.may_be_shared:
                tree.count(node, device, "possible_aliases")
            if role in ("parameters", "gradients"):
                tree.count(node, device, "model_bytes", buffer.size_bytes)
            if role:
                self._roles.setdefault(device, {})[buffer.address] = role
            else:
                self._claimants.setdefault(device, {})[buffer.address] = node
        # A weight that was first met through an alias is still a weight.
        elif buffer.role in ("parameters", "gradients"):
            self._roles.setdefault(device, {})[buffer.address] = buffer.role
        return is_new

    def _claim_saved(self, buffer: Buffer, node: int) -> bool:
        is_new = self._claim(buffer, node, "saved_bytes", buffer.role or "activations")
        # It may have been met through a detached alias, as in a checkpoint's backward pass.
        if buffer.role == "activations":
            self._roles.setdefault(buffer.device, {}).setdefault(buffer.address, buffer.role)
        if is_new and buffer.role in (None, "activations"):
            self._note_saved(buffer.device, buffer.size_bytes)
        return is_new

    def _note_saved(self, device: str, size_bytes: int) -> None:
        if device == HOST and size_bytes >= _LEAST_OFFLOADED_BYTES:
            self._offloaded_bytes += size_bytes

    def count_graph(
        self, inspector: Inspector, root: object, node: int, is_over: Callable[[], bool]
    ) -> None:
        """Count the part of a graph that nothing has claimed yet, newest nodes first."""
        tree, orders = self._tree, self.graph_orders
        # A running total is a chain of nodes of one class, each with one step's graph beside it.
        queue, link = [(root, not self.is_inside_graphs)], type(root)
        while queue:
            if is_over():
                tree.unfinished.setdefault(node, {})
                return
            current, on_chain = queue.pop()
            found = self.graph_node(inspector, current)
            if found.order in orders:
                continue
            for buffer in found.buffers:
                self._claim_saved(buffer, node)
            if found.kept:
                self.kept.setdefault(node, []).extend(found.kept)
            self._store_ids.update(map(id, found.stores))
            self.techniques.update(found.techniques)
            if found.is_partial:
                tree.unfinished.setdefault(node, {})
            if found.order is None:
                continue
            orders.add(found.order)
            tree.count(node, HOST, "graph_nodes")
            if on_chain:
                tree.count(node, HOST, "graphs")
            for source in found.inputs:
                continues = on_chain and type(source) is link
                on_chain &= not continues
                queue.append((source, continues))

    def settle_roles(self) -> dict[str, dict[str, int]]:
        """Each device's bytes in arrays, by role. Call it once, when the walk is over."""
        if self._store_ids:
            self._settle_stores()
        totals: dict[str, dict[str, int]] = {}
        for device, sizes in self._sizes.items():
            roles, total = self._roles.get(device, {}), totals.setdefault(device, {})
            for address, size in sizes.items():
                role = roles.get(address, "other")
                total[role] = total.get(role, 0) + size
        on_devices = [total.get("activations", 0) for d, total in totals.items() if d != HOST]
        if on_devices and self._offloaded_bytes > _LEAST_OFFLOADED_SHARE * sum(on_devices):
            self.techniques.add("offloading")
        return totals

    def claims(self) -> Iterator[tuple[Buffer, Role | None, int]]:
        """Each buffer with its role and its node, once the roles are settled."""
        for buffer, node in self._claims:
            yield buffer, self._roles.get(buffer.device, {}).get(buffer.address), node

    def _settle_stores(self) -> None:
        """What has a shorter name than its place in a store, such as a batch, keeps its role."""
        inside: set[int] = set()
        for node, (parent, obj) in enumerate(
            zip(self._tree.parents, self._tree.objects, strict=True)
        ):
            if parent in inside or id(obj) in self._store_ids:
                inside.add(node)
        for device, claimants in self._claimants.items():
            roles = self._roles.setdefault(device, {})
            for address, node in claimants.items():
                if node in inside and address not in roles:
                    roles[address] = "activations"
                    self._note_saved(device, self._sizes[device][address])
