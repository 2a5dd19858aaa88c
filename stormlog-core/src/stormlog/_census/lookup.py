"""Find the objects behind a holder's name. The name is matched step by step, and never run."""

import difflib
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from stormlog._base.text import counted, shortened
from stormlog._census import unreachable
from stormlog._census.layouts import ANY_ITEM, Layouts, Table, Variable, module_of, name_of
from stormlog._census.members import THROUGH, Members, Named
from stormlog._census.roots import Root, Roots
from stormlog._census.safe_read import Limits
from stormlog._census.waiting import PLURALS, waiting_in_the_job
from stormlog._model.looks import GARBAGE_NAME

_ITEM = re.compile(
    r"""\[(?:\#(?P<position>\d{1,18})|(?P<number>-?\d{1,30})"""
    r"""|'(?P<single>[^']*)'|"(?P<double>[^"]*)"|\*)\]"""
)
_PATH = re.compile(r"""(?:\([^)]*\))?(?:\['[^']*'\]|\["[^"]*"\]|<[^>]*>|[^ ,])*""")
# It tells apart the variables of one name, in several threads or closures.
_ORDINAL = re.compile(r" \(\d{1,9}\)$")
_WITH_VARIABLES = (
    *(types.FunctionType, types.FrameType, types.GeneratorType),
    *(types.CoroutineType, types.AsyncGeneratorType),
)
_MOST_UNNAMED, _MOST_COMPARED, _MOST_NEAR, _LONGEST_ECHO = 2000, 2000, 5, 200


class Lookup:
    def __init__(self, roots: Roots, layouts: Layouts, limits: Limits) -> None:
        self._roots, self._layouts, self._limits = roots, layouts, limits
        # Too many objects have the name, and only some were taken.
        self.is_cut = False
        # The furthest that any way got: how much of the name was left, and at which object.
        self._dead_end: tuple[str, Named] | None = None

    def find(self, name: str) -> list[Named]:
        """A name with `[*]`, or of a variable that exists more than once, leads to several."""
        if name == GARBAGE_NAME:
            return self._taken(self._garbage())
        path, scope = _split(name)
        for variables in self._places(path, scope):
            starts = _numbered(each for each in variables if _begins(path, each.path))
            # The scope may be left out, unless a global has the same name.
            exact = [each for each in starts if each.scope == scope]
            for chosen in (exact, [each for each in starts if _is_within(each.scope, scope)]):
                ends = chain.from_iterable(self._follow(s, path[len(s.path) :]) for s in chosen)
                if found := self._taken(ends):
                    return found
        return []

    def _taken(self, named: Iterable[Named]) -> list[Named]:
        found = list(islice(named, self._limits.names + 1))
        self.is_cut |= len(found) > self._limits.names
        return found[: self._limits.names]

    def _garbage(self) -> Iterator[Named]:
        """Each is named by its address, which is all that it has."""
        if self._limits.lists_all:
            for each in unreachable.garbage(unreachable.all_but(set())):
                yield Named(f"{GARBAGE_NAME}.<{id(each):#x}>", "", each)

    def why_not(self, name: str) -> tuple[str, list[str]]:
        """After `find` has found nothing: the reason, and the names that are most like it."""
        if self._dead_end:
            rest, last = self._dead_end
            members = Members(last, self._layouts)
            reason = f"{last.name} has no {shortened(rest, _LONGEST_ECHO)}"
            asked, count = _ITEM.match(rest), len(members.items)
            is_position = asked and (asked["position"] or (asked["number"] and members.is_indexed))
            # The numbers in an array are not among its members.
            if is_position and (count or not self._layouts.of(last.value).length(last.value)):
                nearest = range(count)[:1] if rest.startswith("[-") else range(count)[-1:]
                reason += f", since it has {counted(count, 'item')}"
                return reason, [members.item(position).name for position in nearest]
            items = map(members.item, range(min(len(members.items), _MOST_COMPARED)))
            children = {
                each.path.removeprefix(last.path): each.name for each in (*members.named, *items)
            }
            step = match[0] if (match := re.match(r".[^.\[]*", rest)) else rest
            near = difflib.get_close_matches(step, children, _MOST_NEAR)
            near = near or [key for key in children if key[:2] != "._"][:_MOST_NEAR]
            return reason, [children[key] for key in near]
        if name.startswith(GARBAGE_NAME):
            return "no such garbage was found, and the collector may have freed it", []
        path = _split(name)[0]
        known = {each.path: each.name for each in reversed(self.variables_of_the_user())}
        heads = dict.fromkeys((re.split(r"[.\[]", path)[0], path))
        near = [n for head in heads for n in difflib.get_close_matches(head, known, _MOST_NEAR)]
        reason = f"no variable is named {shortened(name, _LONGEST_ECHO)}"
        return reason, [known[key] for key in dict.fromkeys(near)][:_MOST_NEAR]

    def variables_of_the_user(self) -> list[Named]:
        return list(_of_roots(self._roots.of_the_user()))

    def _places(self, path: str, scope: str) -> Iterator[Iterable[Named]]:
        """Where its variable may be, the likeliest and cheapest first."""
        roots = self._roots
        if path.startswith(GARBAGE_NAME):
            yield self._garbage()
            return
        yield self.variables_of_the_user()
        yield _of_roots(roots.of_library_frames())
        if path.startswith(PLURALS) and self._limits.lists_all:
            yield [Named(*alike.name[:2], alike.items) for alike in waiting_in_the_job()]
        if THROUGH in scope:
            yield self._inside(scope.partition(THROUGH)[2])
            return
        if not scope:
            spaces = (root for root in roots.of_library_modules() if _may_begin(path, root[0]))
            yield _of_roots(spaces)
            modules = sys.modules.copy().items()
            yield (Named(name, "", module) for name, module in modules if type(name) is str)
        if self._limits.lists_all:
            yield self._in_any_code(path, scope)

    def _inside(self, name: str) -> Iterator[Named]:
        for outer in self.find(name):
            members = Members(outer, self._layouts)
            count = len(members.items) if _split(name)[0].endswith(ANY_ITEM) else 0
            for one in chain([outer], map(members.item, range(count))):
                yield from (each for part in self._parts(one) for each in part.named)

    def _in_any_code(self, path: str, scope: str) -> Iterator[Named]:
        """The variables of closures and of waiting generators, and the user's inner classes."""
        everything: list[Any] = unreachable.all_but(set())
        kinds = set(map(id, _WITH_VARIABLES))
        found = [o for o in everything if id(type(o)) in kinds or issubclass(type(o), type)]
        # Other threads crash if they run while we hold a tuple that they are building.
        everything.clear()
        for each in found:
            if issubclass(type(each), type):
                if module_of(each) in self._roots.user_modules:
                    yield Named(name_of(each), "", each)
            elif type(each) is not types.FunctionType or _may_have(each, path):
                for table in self._layouts.of(each).tables(each):
                    for variable, value in _variables(table):
                        if variable.is_users or scope:
                            yield Named(variable.name, variable.scope, value)

    def _parts(self, holder: Named) -> Iterator[Members]:
        """Its own members, and then those of what it refers to by no name."""
        waiting, seen = deque([holder]), {id(holder.value)}
        while waiting:
            yield (members := Members(waiting.popleft(), self._layouts))
            for value in members.unnamed:
                if id(value) not in seen and len(seen) < _MOST_UNNAMED:
                    seen.add(id(value))
                    waiting.append(members.holder.child("", value))

    def _follow(self, start: Named, rest: str) -> Iterator[Named]:
        # One iterator for each step so far, since `[*]` may stand for millions.
        ways = [iter([(start, rest)])]
        while ways:
            if (way := next(ways[-1], None)) is None:
                ways.pop()
            elif way[1]:
                ways.append(self._step(*way))
            else:
                yield way[0]

    def _step(self, holder: Named, rest: str) -> Iterator[tuple[Named, str]]:
        for members in self._parts(holder):
            onward = _onward(members, rest)
            if first := next(onward, None):
                yield from chain([first], onward)
                return
        if not self._dead_end or len(rest) < len(self._dead_end[0]):
            self._dead_end = rest, holder


def _onward(members: Members, rest: str) -> Iterator[tuple[Named, str]]:
    """The members that the first step of `rest` names, each with what is then left of it."""
    holder = members.holder
    for each in members.named:
        step = each.path[len(holder.path) :]
        if each.scope == holder.scope and _begins(rest, step):
            yield each, rest[len(step) :]
        elif each.scope == holder.scope and step[0] == "[" and rest.startswith(ANY_ITEM):
            yield each, rest[len(ANY_ITEM) :]
    for index, name in members.hidden.items():
        # Whoever asks for it by its name knows that already.
        if name.isidentifier() and _begins(rest, step := f".{name}"):
            yield holder.child(step, members.named[index].value), rest[len(step) :]
    if not (match := _ITEM.match(rest)):
        return
    after, count = rest[match.end() :], len(members.items)
    if match[0] == ANY_ITEM:
        # All of its items are the container, which is quicker to look into.
        if count and not after:
            yield holder, ""
        else:
            yield from ((members.item(position), after) for position in range(count))
    elif match["position"]:
        if int(match["position"]) < count:
            yield members.item(int(match["position"])), after
    else:
        key = int(match["number"]) if match["number"] else match["single"] or match["double"] or ""
        if (position := members.position_of(key)) is not None:
            yield members.item(position, None if members.is_indexed else f"[{key!r}]"), after


def _split(name: str) -> tuple[str, str]:
    path = match[0] if (match := _PATH.match(name)) else ""
    return path, name[len(path) :]


def _begins(path: str, start: str) -> bool:
    return path.startswith(start) and path[len(start) :][:1] in ("", ".", "[")


def _is_within(scope: str, asked: str) -> bool:
    """Whether `asked` is the scope with less said: nothing, no number, or no way that led there."""
    if THROUGH in asked and THROUGH not in scope:
        return False
    inner = _ORDINAL.sub("", scope).partition(THROUGH)[0]
    return not asked or inner in (asked.partition(THROUGH)[0], f"{asked}()")


def _may_begin(path: str, namespace: Any) -> bool:
    module = dict.get(namespace, "__name__")
    return type(module) is str and path.startswith(f"{module}.")


def _may_have(function: types.FunctionType, path: str) -> bool:
    code = function.__code__
    return path.startswith(code.co_freevars + code.co_varnames)


def _variables(table: Table) -> Iterator[tuple[Variable, object]]:
    spell, keys, values = table
    for key, value in zip(keys, values, strict=False):
        if isinstance(step := spell(key), Variable):
            yield step, value


def _of_roots(roots: Iterable[Root]) -> Iterator[Named]:
    for _, table in roots:
        yield from (Named(each.name, each.scope, value) for each, value in _variables(table))


def _numbered(variables: Iterable[Named]) -> list[Named]:
    distinct = list({(each.name, id(each.value)): each for each in variables}.values())
    counts, numbers = Counter(each.name for each in distinct), Counter[str]()
    for index, each in enumerate(distinct):
        if counts[each.name] > 1 and THROUGH not in each.scope:
            numbers[each.name] += 1
            distinct[index] = each._replace(scope=f"{each.scope} ({numbers[each.name]})")
    return distinct
