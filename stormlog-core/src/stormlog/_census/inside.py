"""Look into one holder: find it, measure its children, and compare with the last look."""

import heapq
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import attrs

from stormlog._census import last_looks
from stormlog._census.census import Surveyor
from stormlog._census.child_sizes import (
    Children,
    Measure,
    field_of,
    measured_alone,
    size_of,
)
from stormlog._census.last_looks import Figures
from stormlog._census.layouts import ANY_ITEM, Kind, Layouts
from stormlog._census.lookup import Lookup
from stormlog._census.members import Named, outline_of
from stormlog._census.roots import Roots
from stormlog._census.safe_read import Limits, Rest, read_safely
from stormlog._census.tree import Tally
from stormlog._census.walk import Walk
from stormlog._model.inspectors import Inspector
from stormlog._model.looks import Answer, HolderContents, Member, Total
from stormlog._process.originals import time

# Any before the last so many are measured by type.
_MOST_RANKED = 200_000
_MOST_NAMES_KEPT = 256
# An attribute below both is not worth a row.
_LEAST_BYTES, _LEAST_SHARE = 1024, 0.001
# All the children that cannot be followed from one look to the next are compared as one.
_UNFOLLOWED = -1
# A last step that another child takes over once this one is gone.
_BY_POSITION = re.compile(r"(?<=\[)#\d+\]$|(?<=\.<)hidden(?: \d+)?>$")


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
    children = Children(name, found, layouts)
    count = len(children.values)
    variables = {id(each.value): each for each in reversed(lookup.variables_of_the_user())}
    ranked = _ranked(children, min(_MOST_RANKED, limits.names))
    measure = Measure(walk, children, ranked, variables)
    # Without a copy, the job would wait for all of it.
    alone = (
        None if limits.no_copy else measured_alone(Walk(roots, inspectors, limits), roots, children)
    )
    look = _Look(children, measure, alone, variables, layouts, is_cut=lookup.is_cut)
    contents = look.contents(top)
    figures = look.figures(time_s, contents)
    changes = []
    if then := earlier.get(contents.name):
        changes.append(last_looks.compared(then, figures, lambda key: look.part(key).name))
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


def _ranked(children: Children, most: int) -> list[int]:
    count, named = len(children.values), min(len(children.named), most)
    return [*range(named), *range(max(count - most + named, named), count)]


def _once_gone(child: Named) -> str:
    return _BY_POSITION.sub(r"was \g<0>", child.path) + child.scope


class _Look:
    """Puts what was measured into the terms of an answer."""

    def __init__(
        self,
        children: Children,
        measure: Measure,
        alone: Measure | None,
        variables: Mapping[int, Named],
        layouts: Layouts,
        *,
        is_cut: bool,
    ) -> None:
        self._children, self._measure, self._alone = children, measure, alone
        self._variables, self._layouts = variables, layouts
        unread = any(layout.inspector and not layout.read for layout in layouts.values())
        self._is_partial = is_cut or unread or bool(measure.unfinished)
        self._sizes = {index: size_of(measure.tally(node)) for index, node in measure.nodes.items()}
        # Of the children that are one object, the first.
        self._firsts = {id(children.values[index]): index for index in reversed(self._sizes)}
        self._variable_sizes = {node: size_of(measure.tally(node)) for node in measure.variables}
        # By identity, a child's index or a variable.
        self._parts: dict[int, int | Named] = {}

    def contents(self, top: int) -> HolderContents:
        children, measure = self._children, self._measure
        total = size_of(measure.total)
        in_variables = sum(self._variable_sizes.values())
        worthy = (at for at in self._sizes if self._is_worth_a_row(at, total - in_variables))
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
            variables=tuple(self._variable_rows(top)),
            variable_bytes=in_variables,
            types=tuple(types),
        )

    def _variable_rows(self, top: int) -> Iterator[Member]:
        measure, sizes = self._measure, self._variable_sizes
        for node in heapq.nlargest(top, sizes, sizes.__getitem__):
            if sizes[node] >= _LEAST_BYTES:
                member = self._member(measure.variables[node], measure.tally(node), None)
                yield attrs.evolve(member, partial=node in measure.unfinished)

    def figures(self, time_s: float, contents: HolderContents) -> Figures:
        children, measure = self._children, self._measure
        done = [index for index, node in measure.nodes.items() if node not in measure.unfinished]
        is_whole = len(done) == len(children.values) and not measure.unfinished
        sizes = Counter[int]()
        for index in done:
            if (key := children.identity(index)) is not None:
                self._parts[key] = index
                sizes[key] += self._sizes[index]
            elif is_whole:
                sizes[_UNFOLLOWED] += self._sizes[index]
        for node, variable in measure.variables.items():
            if node not in measure.unfinished:
                self._parts[key := hash(variable.name)] = variable
                sizes[key] += self._variable_sizes[node]
        largest = (key for key, _ in sizes.most_common(_MOST_NAMES_KEPT))
        return Figures(
            time_s=time_s,
            bytes=None if contents.partial else contents.bytes,
            items=contents.items,
            identities=array("q", sizes),
            sizes=array("q", sizes.values()),
            names={key: _once_gone(self.part(key)) for key in largest},
            is_whole=is_whole,
        )

    def part(self, identity: int) -> Named:
        """What one of the identities of `figures` stands for."""
        if identity == _UNFOLLOWED:
            holder = self._children.holder
            return holder.child(ANY_ITEM, None) if holder else Named(self._children.name, "", None)
        part = self._parts[identity]
        return self._children.child(part) if isinstance(part, int) else part

    def _is_worth_a_row(self, index: int, total: int) -> bool:
        children = self._children
        if index >= len(children.named) or index in children.columns or not children.holder:
            return True
        tally = self._measure.tally(self._measure.nodes[index])
        if self._sizes[index]:
            shown = max(self._sizes[index], field_of(tally, "visible_bytes"))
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
            sizes[name] += size_of(measure.tally(node))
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
            first = self._firsts[id(value)]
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
        length, size = layout.length(named.value), size_of(tally)
        buffers = layout.contents(named.value).buffers
        gradients = sum(each.size_bytes for each in buffers if each.role == "gradients")
        arrays = field_of(tally, "arrays")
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
            array_bytes=field_of(tally, "array_bytes"),
            visible_bytes=field_of(tally, "visible_bytes"),
            gradient_bytes=min(gradients, size),
            saved_bytes=field_of(tally, "saved_bytes"),
            opaque_objects=field_of(tally, "opaque_objects"),
            shared_bytes=None if alone is None else max(size - size_of(alone), 0),
            upper_bound=arrays > 1 and field_of(tally, "possible_aliases") > 0,
        )
