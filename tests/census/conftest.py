import pytest

from stormlog._census import roots

_RUNNER = ("_pytest.", "pluggy.", "xdist.", "execnet.", __name__)


@pytest.fixture(autouse=True)
def without_the_other_tests(monkeypatch, request):
    """To walk the whole suite would take each census in this process most of a second."""
    running, is_users, own = roots.running_frames, roots.Roots._is_users, request.module.__name__

    def is_the_tests(frame):
        return not str(frame.f_globals.get("__name__")).startswith(_RUNNER)

    def is_wanted(self, name):
        return (name == own or not name.startswith("tests.")) and is_users(self, name)

    monkeypatch.setattr(roots, "running_frames", lambda: list(filter(is_the_tests, running())))
    monkeypatch.setattr(roots.Roots, "_is_users", is_wanted)
    # Or each copy would work out anew which of thousands of modules are the user's.
    roots.Roots()
