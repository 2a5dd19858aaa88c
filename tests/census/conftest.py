import pytest


@pytest.fixture(autouse=True)
def quick_censuses_here(without_the_other_tests):
    """Nearly every test in this folder takes a census of its own process."""
