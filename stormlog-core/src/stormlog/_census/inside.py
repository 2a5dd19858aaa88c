"""Look into one holder: measure each of its children, with what they share counted once."""

import heapq
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import attrs

from stormlog._census import last_looks
from stormlog._census.census import Surveyor
from stormlog._census.last_looks import Figures
from stormlog._census.layouts import Kind, Layouts, unnamed
from stormlog._census.lookup import Lookup
from stormlog._census.members import Members, Named, outline_of
from stormlog._census.roots import Roots
from stormlog._census.safe_read import Limits, Rest, read_safely
from stormlog._census.tree import TOP, Tally, add
from stormlog._census.walk import Walk
from stormlog._model.inspectors import Column, Inspector
from stormlog._model.looks import Answer, HolderContents, Member, Total
from stormlog._model.records import HOST
from stormlog._process.originals import time

# Up to so many children are walked side by side, so that what they share goes to the nearest.
_MOST_SIDE_BY_SIDE = 256
# Any before the last so many are measured by type.
_MOST_RANKED = 200_000
# An attribute below both is not worth a row.
_LEAST_BYTES, _LEAST_SHARE = 1024, 0.001
_BYTES = HOST, "bytes"


class _Result(NamedTuple):
    answer: Answer
    figures: Figures | None
    faults: dict[int, str]


def look_into(name: str, top: int, surveyor: Surveyor, rest: Rest) -> Answer:
    work = partial(_look, name, top, surveyor.inspectors, last_looks.recall())
    answer, figures, faults = read_safely(work, rest, job_waits=surveyor.job_waits)
    for inspector in surveyor.inspectors:
        if reason := faults.get(id(inspector)):
            surveyor.failed(inspector, reason)
    if answer.holder and figures:
        last_looks.remember(figures, holder=answer.holder.name)
    return answer


class _Children:
    """Those of one object, or the several objects that one name stands for."""

    def __init__(self, name: str, found: Sequence[Named], layouts: Layouts) -> None:
        self.holder = found[0] if len(found) == 1 else None
        self.name = self.holder.name if self.holder else name
        self._members = Members(self.holder, layouts) if self.holder else None
        self.named = self._members.named if self._members else found
        self.values = [each.value for each in self.named]
        self.columns = {at: each.column for at, each in enumerate(self.named) if each.column}
        if self._members:
            self.columns.update(enumerate(self._members.columns, len(self.named)))
            self.values += self._members.items
        # The objects that lead to the holder are no part of it, though it may refer back to them.
        self.above: dict[int, str] = {}
        for link in (each.parent for each in found):
            while link and id(link.value) not in self.above:
                self.above[id(link.value)], link = link.name, link.parent
        if self.holder:
            self.above[id(self.holder.value)] = self.name

    def child(self, index: int) -> Named:
        if self._members and index >= len(self.named):
            return self._members.item(index - len(self.named))
        return self.named[index]

    def identity(self, index: int) -> int:
        if self._members and index >= len(self.named):
            return self._members.identity(index - len(self.named))
        return hash(self.named[index].name)


class _Measure:
    """One walk over the children and then the holder. It counts nothing that it has seen."""

    def __init__(self, walk: Walk, children: _Children, ranked: Iterable[int]) -> None:
        self._walk, self._children = walk, children
        # The node of each child that is measured by itself.
        self.nodes = {index: self._node() for index in ranked}
        # By the name of their type, the node of the others and their number.
        self.groups: list[tuple[str, int, int]] = []
        self._pools: dict[int, int] = {}
        self._measure_children()
        self._own = self._node()
        self._measure_holder()
        walk.finish_graphs()
        tree = walk.tree
        tree.summary()
        self.unfinished = {tree.origins[node] for node in tree.unfinished}
        self._share_out()
        # If the walk has met anything of ours, this would be part of a cycle that kept the job's.
        tree.objects.clear()

    def _node(self) -> int:
        return self._walk.tree.grow(TOP, str, "")

    def _meet(self, value: object, node: int) -> None:
        self._walk.meet((unnamed, [0], [value]), node)

    def _measure_children(self) -> None:
        walk, values, columns = self._walk, self._children.values, self._children.columns
        is_short = len(values) <= _MOST_SIDE_BY_SIDE
        # While we refer to them too, the walk remembers them, and does not count them twice.
        held = {index: list(column.items) for index, column in columns.items()}
        for index, node in self.nodes.items():
            if index in columns:
                walk.absorb(held[index].copy(), node)
                if columns[index].own_bytes is not None:
                    continue
            if is_short or index < min(len(self._children.named), _MOST_SIDE_BY_SIDE):
                self._meet(values[index], node)
        walk.finish()
        for index, node in () if is_short else self.nodes.items():
            if index not in columns or columns[index].own_bytes is None:
                walk.absorb([values[index]], node)
        by_type: dict[int, list[object]] = defaultdict(list)
        others = [value for index, value in enumerate(values) if index not in self.nodes]
        deque(map(list.append, map(by_type.__getitem__, map(id, map(type, others))), others), 0)
        for group in by_type.values():
            self.groups.append((walk.layouts.of(group[0]).name, node := self._node(), len(group)))
            walk.absorb(group, node)

    def _portions(self) -> Iterator[tuple[Column, int]]:
        """The columns that lie in a block with others, and the node of each."""
        children = self._children
        pairs = [(column, self.nodes.get(index)) for index, column in children.columns.items()]
        if children.holder and children.holder.column:
            pairs.append((children.holder.column, self._own))
        return ((column, node) for column, node in pairs if node and column.own_bytes is not None)

    def _measure_holder(self) -> None:
        walk, holder = self._walk, self._children.holder
        if holder:
            walk.seen.discard(id(holder.value))
        for column, _ in self._portions():
            if id(column.value) not in self._pools:
                self._pools[id(column.value)] = pool = self._node()
                walk.absorb([column.value], pool)
        if holder:
            self._meet(holder.value, self._own)
        walk.finish()

    def _share_out(self) -> None:
        tree, holder = self._walk.tree, self._children.holder
        left = {key: _size(self.tally(pool)) for key, pool in self._pools.items()}
        for column, node in self._portions():
            portion = min(column.own_bytes or 0, left[id(column.value)])
            left[id(column.value)] -= portion
            tree.python_bytes[node] += portion
        self.total = self.tally(TOP)
        if holder and holder.column:
            # The rest of its block is other columns.
            self.total = {_BYTES: _size(self.total) - sum(left.values())}
        elif holder and left:
            # What no column shows of a block is pinned, as by a few rows of a larger table.
            shown = min(_field(self.total, "array_bytes"), _field(self.total, "visible_bytes"))
            self.total[HOST, "visible_bytes"] = max(shown - sum(left.values()), 0)

    def tally(self, node: int) -> Tally:
        return self._walk.tree.own_tally(node)


def _field(tally: Tally, name: str) -> int:
    """Over all devices."""
    return round(sum(amount for (_, field), amount in tally.items() if field == name))


def _size(tally: Tally) -> int:
    return _field(tally, "bytes")


def _look(
    name: str,
    top: int,
    inspectors: Sequence[Inspector],
    earlier: Mapping[str, Figures],
    limits: Limits,
) -> _Result:
    time_s, roots = time.monotonic(), Roots()
    walk = Walk(roots, inspectors, limits)
    layouts, lookup = walk.layouts, Lookup(roots, walk.layouts, limits)
    if not (found := lookup.find(name)):
        reason, near = lookup.why_not(name)
        return _Result(Answer(unknown=reason, near=tuple(near)), None, dict(layouts.faults))
    children = _Children(name, found, layouts)
    count = len(children.values)
    variables = {id(each.value): each for each in reversed(lookup.variables_of_the_user())}
    fence = _fence(children, variables, layouts)
    walk.seen |= fence
    ranked = _ranked(children, min(_MOST_RANKED, limits.names))
    measure = _Measure(walk, children, ranked)
    # Without a copy, the job would wait for all of it.
    alone = None if limits.no_copy else _alone(Walk(roots, inspectors, limits), roots, children)
    look = _Look(children, measure, alone, variables, layouts, is_cut=lookup.is_cut)
    contents = look.contents(top)
    figures = look.figures(time_s, contents)
    changes = []
    if then := earlier.get(contents.name):
        indices = {children.identity(index): index for index in ranked}
        changes.append(
            last_looks.compared(then, figures, lambda k: children.child(indices[k]).name)
        )
    notes = []
    if len(ranked) < count:
        notes.append(
            f"Only the last {len(ranked):,} of its {count:,} children were ranked and compared."
            " The totals cover all of them."
        )
    if limits.no_copy and contents.partial:
        notes.append(
            f"Stormlog could only look briefly, with no copy of the job: {limits.no_copy}."
        )
    answer = Answer(holder=contents, changes=tuple(changes), notes=tuple(notes))
    return _Result(answer, figures, dict(layouts.faults))


def _ranked(children: _Children, most: int) -> list[int]:
    count, named = len(children.values), min(len(children.named), most)
    return [*range(named), *range(max(count - most + named, named), count)]


def _fence(children: _Children, variables: Mapping[int, Named], layouts: Layouts) -> set[int]:
    """Where the walk stops, or any object that knows its application would hold all of that."""
    leading = (Kind.OBJECT, Kind.CLASS, Kind.FUNCTION)
    named = {key for key, each in variables.items() if layouts.of(each.value).kind in leading}
    return named.difference(map(id, children.values)).union(children.above)


def _alone(walk: Walk, roots: Roots, children: _Children) -> _Measure | None:
    """Measure it again after all else, which leaves what nothing else keeps."""
    holder = children.holder
    if holder is None or holder.column:
        return None
    walk.seen.add(id(holder.value))
    for group in (roots.of_the_user, roots.of_library_frames):
        walk.start_at(group())
        walk.finish()
    walk.finish_graphs()
    walk.seen.update(children.above)
    before = sum(walk.tree.python_bytes) + sum(map(_size, walk.tree.tallies.values()))
    is_short = len(children.values) <= _MOST_SIDE_BY_SIDE or children.columns
    measure = _Measure(walk, children, range(len(children.values)) if is_short else ())
    add(measure.total, {_BYTES: before}, -1)
    return None if measure.unfinished else measure


class _Look:
    """Puts what was measured into the terms of an answer."""

    def __init__(
        self,
        children: _Children,
        measure: _Measure,
        alone: _Measure | None,
        variables: Mapping[int, Named],
        layouts: Layouts,
        *,
        is_cut: bool,
    ) -> None:
        self._children, self._measure, self._alone = children, measure, alone
        self._variables, self._layouts = variables, layouts
        unread = any(layout.inspector and not layout.read for layout in layouts.values())
        self._is_partial = is_cut or unread or bool(measure.unfinished)
        self._sizes = {index: _size(measure.tally(node)) for index, node in measure.nodes.items()}

    def contents(self, top: int) -> HolderContents:
        children, measure = self._children, self._measure
        total = _size(measure.total)
        worthy = (index for index in self._sizes if self._is_worth_a_row(index, total))
        rows = tuple(map(self._row, heapq.nlargest(top, worthy, self._sizes.__getitem__)))
        types = self._types()
        in_children = sum(each.bytes for each in types)
        whole = children.holder or Named(children.name, "", None)
        member = self._member(whole, measure.total, self._alone.total if self._alone else None)
        if children.holder is None:
            member = attrs.evolve(member, type="", items=len(children.values))
        return HolderContents(
            **attrs.asdict(attrs.evolve(member, partial=self._is_partial), recurse=False),
            children=rows,
            other_children=len(children.values) - len(rows),
            other_bytes=in_children - sum(row.bytes for row in rows),
            own_bytes=total - in_children,
            types=tuple(types),
        )

    def figures(self, time_s: float, contents: HolderContents) -> Figures:
        children, measure = self._children, self._measure
        done = [index for index, node in measure.nodes.items() if node not in measure.unfinished]
        largest = heapq.nlargest(_MOST_SIDE_BY_SIDE, done, self._sizes.__getitem__)
        return Figures(
            time_s=time_s,
            bytes=None if contents.partial else contents.bytes,
            items=contents.items,
            identities=array("q", map(children.identity, done)),
            sizes=array("q", map(self._sizes.__getitem__, done)),
            names={children.identity(index): children.child(index).name for index in largest},
            is_whole=len(done) == len(children.values),
        )

    def _is_worth_a_row(self, index: int, total: int) -> bool:
        children = self._children
        if index >= len(children.named) or index in children.columns or not children.holder:
            return True
        tally = self._measure.tally(self._measure.nodes[index])
        if self._sizes[index]:
            shown = max(self._sizes[index], _field(tally, "visible_bytes"))
            return shown >= min(_LEAST_BYTES, _LEAST_SHARE * total)
        # Such as tied weights, which have been counted under their first name.
        kind = self._layouts.of(children.values[index]).kind
        return kind is Kind.MEASURED or (kind is Kind.OBJECT and bool(self._twin(index)))

    def _types(self) -> list[Total]:
        children, measure = self._children, self._measure
        counts, sizes = Counter[str](), Counter[str]()
        for index, size in self._sizes.items():
            column = children.columns.get(index)
            name = column.dtype if column else self._layouts.of(children.values[index]).name
            counts[name] += 1
            sizes[name] += size
        for name, node, count in measure.groups:
            counts[name] += count
            sizes[name] += _size(measure.tally(node))
        return [Total(name=name, count=counts[name], bytes=n) for name, n in sizes.most_common()]

    def _twin(self, index: int) -> str | None:
        """Another name for the same object, unless it is one that Python shares anyway."""
        children = self._children
        value = children.values[index]
        layout = self._layouts.of(value)
        is_small = layout.kind is Kind.LEAF and layout.bytes_of([value]) < _LEAST_BYTES
        if index in children.columns or layout.kind is Kind.SKIPPED or is_small:
            return None
        if id(value) in children.above:
            return children.above[id(value)]
        if not self._sizes[index]:
            first = next(at for at in self._sizes if children.values[at] is value)
            if first != index:
                return children.child(first).name if self._sizes[first] else None
        variable = self._variables.get(id(value))
        return variable.name if variable and variable.name != children.child(index).name else None

    def _row(self, index: int) -> Member:
        measure, alone, node = self._measure, self._alone, self._measure.nodes[index]
        own = alone.tally(alone.nodes[index]) if alone and index in alone.nodes else None
        member = self._member(self._children.child(index), measure.tally(node), own)
        return attrs.evolve(member, same_as=self._twin(index), partial=node in measure.unfinished)

    def _member(self, named: Named, tally: Tally, alone: Tally | None) -> Member:
        layout, outline = self._layouts.of(named.value), outline_of(named, self._layouts)
        length, size = layout.length(named.value), _size(tally)
        buffers = layout.contents(named.value).buffers
        gradients = sum(each.size_bytes for each in buffers if each.role == "gradients")
        arrays = _field(tally, "arrays")
        # An index or one of pandas' own arrays is known by its class.
        is_class = outline.dtype == layout.name
        return Member(
            name=named.name,
            type="column" if named.column and not is_class else layout.name,
            bytes=size,
            devices={d: round(n) for (d, field), n in tally.items() if field == "bytes" and n},
            items=length if length >= 0 else None,
            shape=outline.shape and tuple(map(int, outline.shape)),
            dtype=str(outline.dtype) if outline.dtype and not is_class else None,
            arrays=arrays,
            array_bytes=_field(tally, "array_bytes"),
            visible_bytes=_field(tally, "visible_bytes"),
            gradient_bytes=min(gradients, size),
            saved_bytes=_field(tally, "saved_bytes"),
            opaque_objects=_field(tally, "opaque_objects"),
            shared_bytes=None if alone is None else max(size - _size(alone), 0),
            upper_bound=arrays > 1 and _field(tally, "possible_aliases") > 0,
        )
