import signal

import pytest

# Started last, one of these would leave the other workers idle for minutes.
LONGEST_FILES = (
    "tests/test_examples.py",
    "tests/escalation/test_cases.py",
    "tests/test_install.py",
    "tests/legacy_files/test_commands.py",
    "tests/hardening/",
    "tests/ledger/test_flight.py",
    "tests/callbacks/",
    "tests/jax_plugin/test_compilations.py",
    "tests/estimates/",
)


@pytest.fixture(scope="session", autouse=True)
def signals_as_in_a_terminal():
    """A shell's `&` and nohup leave signals ignored, and the tests' jobs would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(name) for name in LONGEST_FILES])
