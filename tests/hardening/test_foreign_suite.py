"""Someone else's tests give the same results under `stormlog run -m pytest`."""

from hardening.foreign_suites import both_ways

import stormlog


def test_numpys_regression_tests_have_the_same_outcomes(tmp_path):
    """Many of them count references, or expect no warning."""
    bare, watched = both_ways(["numpy._core.tests.test_regression"], tmp_path, {})
    assert watched == bare
    assert list(bare[1].values()).count("passed") > 250
    recording = stormlog.load(tmp_path / "recording")
    assert stormlog.analyze(recording).exit_code == bare[0]
    # Only a recorder inside the job counts them.
    assert recording.timelines("python_modules")
