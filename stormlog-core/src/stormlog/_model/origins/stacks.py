"""Describe memory by the call stack that made it."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import attrs

from stormlog._model.origins import activities
from stormlog._model.origins.calls import Frame, Sources, callee
from stormlog._model.origins.modules import is_entry, module_in
from stormlog._model.origins.packages import package_of, version_of
from stormlog._model.peak import PartRole, PeakPart
from stormlog._model.records import Library, Location
from stormlog._model.source import is_own_file, is_user_file, lines_of, locate
from stormlog._process.stacks import callers

# They allocate on behalf of whoever calls them. With each, the names that it is imported under.
ARRAY_LIBRARIES = {"torch", "F", "jax", "jaxlib", "jnp", "tensorflow", "tf", "numpy", "np"}
_PLUMBING = re.compile(
    r"_.*|<.*|forward|call|apply|fn|func|inner|cache_miss|.*(?:wrap|decorat|handler|reraise).*"
)
# Patterns for "file:function", of the calls in which arrays of a role are made.
_MADE_IN: dict[PartRole, re.Pattern[str]] = {
    "optimizer state": re.compile(r"torch/optim/.*:_init_group|keras/src/optimizers/.*:build"),
    "parameters": re.compile(
        r"torch/nn/modules/(?:module\.py:_apply$|.*:__init__)|torch/nn/parameter\.py:__deepcopy__"
        r"|keras/src/layers/layer\.py:add_weight",
        re.MULTILINE,
    ),
}
_IMPORTING = "<frozen importlib._bootstrap"
_MOST_CALLS = 16

BASELINE = PeakPart(role="baseline")


@attrs.frozen(kw_only=True)
class Machine:
    """What is known of the machine on which a stack was taken."""

    is_users: Callable[[str], bool]
    sources: Sources = lambda file: ()
    locate: Callable[[str, int, str | None], Location] = lambda file, line, function: Location(
        file=file, line=line, function=function
    )
    # Of the package that has this file.
    version_of: Callable[[str], str | None] = lambda file: None


HERE = Machine(is_users=is_user_file, sources=lines_of, locate=locate, version_of=version_of)


def made_by(frames: Iterable[Sequence[Any]], machine: Machine = HERE) -> PeakPart:
    """A part of no bytes, from Python frames of (file, line, function), innermost first."""
    stack = [frame for each in frames if not is_own_file((frame := Frame(*each)).file)][::-1]
    if is_importing((frame.file for frame in reversed(stack)), machine):
        return BASELINE
    # The library code that the user's innermost line called, innermost first.
    called = list(takewhile(lambda frame: not machine.is_users(frame.file), reversed(stack)))
    users = stack[-len(called) - 1] if len(called) < len(stack) else None
    name = callee(stack[-1], machine.sources) if stack else None
    activity, module = (
        activities.activity_in(stack, machine.is_users),
        module_in(stack, machine.sources),
    )
    makes_arrays = {name and name.partition(".")[0], *(_package(frame) for frame in stack[-1:])}
    return PeakPart(
        role="native"
        if activity == activities.COMPILING
        else _role(stack, makes_arrays=bool(module or makes_arrays & ARRAY_LIBRARIES)),
        location=users and machine.locate(users.file, users.line, users.function),
        library=_library(called, machine),
        module=module,
        operation=_operation(called, name),
        activity=activity,
        stack=tuple(_calls_that_matter(stack, machine))[-_MOST_CALLS:],
    )


def made_here() -> PeakPart:
    """From the calling thread's own stack."""
    frames = callers(sys._getframe(1))
    return made_by((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames)


def is_importing(files: Iterable[str], machine: Machine = HERE) -> bool:
    """Whether the user's innermost line led to an import. The innermost frame's file is first."""
    called = takewhile(lambda file: not machine.is_users(file), files)
    return any(file.startswith(_IMPORTING) for file in called)


def _package(frame: Frame) -> str | None:
    return package_of(frame.file)


def _role(stack: Sequence[Frame], *, makes_arrays: bool) -> PartRole:
    """Until a census finds that something keeps it."""
    calls = activities.as_text(stack)
    known = (role for role, pattern in _MADE_IN.items() if pattern.search(calls))
    return next(known, "temporaries" if makes_arrays else "unexplained")


def _library(called: Sequence[Frame], machine: Machine) -> Library | None:
    for frame in sorted(called, key=lambda frame: _package(frame) in ARRAY_LIBRARIES):
        if name := _package(frame):
            version = machine.version_of(frame.file)
            return Library(name=name, version=version, file=frame.file, line=frame.line or None)
    return None


def _operation(called: Sequence[Frame], name: str | None) -> str | None:
    """The array library's function that was called from outside it, or else the innermost call."""
    inside = takewhile(lambda frame: _package(frame) in ARRAY_LIBRARIES, called)
    functions = [frame.function or "" for frame in takewhile(lambda f: not is_entry(f), inside)]
    innermost = [re.sub(r"\[.*?\]", "", name).rpartition(".")[2]] if name else []
    return next((f for f in (*functions[::-1], *innermost) if not _PLUMBING.fullmatch(f)), None)


def _calls_that_matter(stack: Sequence[Frame], machine: Machine) -> Iterator[Location]:
    """The user's, each entry into a library, each module's `forward`, and the innermost."""
    package = None
    for frame in stack:
        before, package = package, _package(frame)
        if machine.is_users(frame.file):
            yield machine.locate(frame.file, frame.line, frame.function)
        elif (
            frame is stack[-1]
            or frame.function == "forward"
            or (package and package != before and not _PLUMBING.fullmatch(frame.function or ""))
        ):
            yield Location(file=frame.file, line=frame.line, function=frame.function)
