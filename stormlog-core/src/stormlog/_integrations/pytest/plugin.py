"""The entry point that every pytest run loads. The rest waits until a suite asks for it."""

# An old pytest has none of the classes that the annotations name, and must still start.
from __future__ import annotations

import pytest

_MARK = "memory_limit"
_NAME = "stormlog-meter"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("stormlog").addoption(
        "--stormlog-hungriest",
        type=int,
        metavar="N",
        help="Measure every test's memory, and list the N that took most (0 for all).",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARK}(size, device=None): fail the test if its memory peaks more than size, such as"
        " '2GiB', above its start: on the accelerator if it uses one, or else on the host.",
    )
    if (count := config.getoption("stormlog_hungriest")) is not None:
        if count < 0:
            raise pytest.UsageError("--stormlog-hungriest takes a number of tests, or 0 for all.")
        _switch_on(config)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker(_MARK) for item in session.items):
        _switch_on(session.config)
    elif not session.config.pluginmanager.has_plugin(_NAME):
        # A hook for each test would cost every suite, so a late mark is looked for at the end.
        session.config.add_cleanup(lambda: _refuse_late_marks(session))


def _refuse_late_marks(session: pytest.Session) -> None:
    if late := next((item for item in session.items if item.get_closest_marker(_MARK)), None):
        raise pytest.UsageError(
            f"The {_MARK} of {late.nodeid} was not checked, since it was added after collection."
            " Put it on the test, or add it in pytest_collection_modifyitems."
        )


def _switch_on(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        from stormlog._integrations.pytest.hooks import Limits

        config.pluginmanager.register(Limits(_MARK, config.getoption("stormlog_hungriest")), _NAME)
