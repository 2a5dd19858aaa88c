"""Measure tests, hold them to their limits, and list the hungriest."""

import gc
import inspect
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import attrs
import pytest

from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._base.text import counted, printable, size
from stormlog._integrations.pytest.peak import Rise, Rises
from stormlog._model.records import HOST

# By device. None stands for the one that the test turns out to use.
_Sizes = dict[str | None, int]

_LIMITS = pytest.StashKey[_Sizes]()
_RISE = pytest.StashKey[Rise | None]()
_IN_DOUBT = pytest.StashKey[bool]()
# xdist sends a report's attributes to the controller, if they are plain data.
_ATTRIBUTE, _DOUBT_ATTRIBUTE = "stormlog_rise", "stormlog_in_doubt"
_MOST_DOUBTS = 5
_USAGE = 'Write @pytest.mark.memory_limit("2GiB"), or memory_limit("2GiB", device="host").'


class Limits:
    def __init__(self, mark: str, listed: int | None) -> None:
        """`listed` is the length of the table: 0 for every test, and None for no table."""
        self._mark, self._listed = mark, listed
        self._rises: list[tuple[Rise, str]] = []
        self._doubts: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        try:
            item.stash[_LIMITS] = _limits(item.iter_markers(self._mark))
        except StormlogError as error:
            raise pytest.fail.Exception(f"{self._mark}: {error}", pytrace=False) from None

    # Innermost, so that what other plugins do around the call is not the test's.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        limits = item.stash.get(_LIMITS, {})
        if not limits and self._listed is None:
            return (yield)
        rises = Rises()
        # What earlier tests left would hide as much of this one's, if it were freed meanwhile.
        for name in ("last_exc", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        # A full collection takes too long to be run for every test of a suite.
        gc.collect(2 if limits else 1)
        try:
            with _locals_kept(getattr(item, "function", None)), rises:
                yield
        finally:
            item.stash[_RISE] = rises.main()
        if breaches := list(_breaches(limits, rises)):
            pytest.fail("\n".join(breaches), pytrace=False)
        item.stash[_IN_DOUBT] = _may_have_missed(limits, rises)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and (rise := item.stash.get(_RISE, None)):
            setattr(report, _ATTRIBUTE, attrs.asdict(rise))
            setattr(report, _DOUBT_ATTRIBUTE, item.stash.get(_IN_DOUBT, False))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._listed is not None and (fields := getattr(report, _ATTRIBUTE, None)):
            self._rises.append((Rise(**fields), report.nodeid))
        if getattr(report, _DOUBT_ATTRIBUTE, False):
            self._doubts.append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._rises:
            self._list_hungriest(terminalreporter)
        if self._doubts:
            terminalreporter.write_sep("=", f"{self._mark}: passed on inexact peaks", yellow=True)
            terminalreporter.write_line(
                f"A brief spike may have been missed in {counted(len(self._doubts), 'test')}, since"
                " no new high-water mark was set. To be sure of one, run it alone."
            )
            for test in self._doubts[:_MOST_DOUBTS]:
                terminalreporter.write_line(printable(f"  {test}"))

    def _list_hungriest(self, terminalreporter: Any) -> None:
        # An accelerator's memory is the scarcer.
        self._rises.sort(key=lambda row: (row[0].device == HOST, -row[0].bytes))
        shown = self._rises[: self._listed or None]
        width = max(len(rise.device) for rise, _ in shown)
        terminalreporter.write_sep("=", "hungriest tests: peak memory above the start")
        for rise, test in shown:
            how = "exact" if rise.exact else "sampled"
            line = f"{size(rise.bytes):>11}  {rise.device:<{width}}  {how:<7}  {test}"
            terminalreporter.write_line(printable(line))


@contextmanager
def _locals_kept(function: Any) -> Iterator[None]:
    """Keep a test's variables until the last reading. It may never have let the sampler run."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    frames: list[FrameType] = []

    def catch(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is code:
            frames.append(frame)
            sys.setprofile(None)

    if code and sys.getprofile() is None:
        sys.setprofile(catch)
    try:
        yield
    finally:
        frames.clear()
        if sys.getprofile() is catch:
            sys.setprofile(None)


def _limits(marks: Iterable[pytest.Mark]) -> _Sizes:
    """A test's own mark comes first, and replaces its class's or module's."""
    limits: _Sizes = {}
    for mark in marks:
        given = dict(mark.kwargs)
        device = given.pop("device", None)
        sizes = [*mark.args, *([given.pop("size")] if "size" in given else [])]
        if len(sizes) != 1 or given or not isinstance(device, str | None):
            raise StormlogError(_USAGE)
        limits.setdefault(device, parse_size(str(sizes[0])))
    return limits


def _may_have_missed(limits: _Sizes, rises: Rises) -> bool:
    """Whether a spike past a limit could have come and gone between two samples."""
    main = rises.main()
    return any(
        rise.most_bytes is None or rise.most_bytes > limit
        for device, limit in limits.items()
        for rise in rises.by_device.values()
        # An accelerator that seemed idle may have had nothing but the spike.
        if rise.device == device or (device is None and (rise is main or rise.device != HOST))
    )


def _breaches(limits: _Sizes, rises: Rises) -> Iterator[str]:
    for device, limit in limits.items():
        rise = rises.main() if device is None else rises.by_device.get(device)
        if rise is None:
            measured = ", ".join(rises.by_device) or "none"
            yield (
                f"The memory of {device or 'this process'} was not measured, so its limit cannot"
                f" be checked. Devices that were: {measured}."
            )
        elif rise.bytes > limit:
            yield (
                f"Memory on {rise.device} peaked {'' if rise.exact else 'at least '}"
                f"{size(rise.bytes)} above the test's start, which is"
                f" {size(rise.bytes - limit)} past its limit of {size(limit)}."
            )
