"""`TEST_EFFORT=100 pytest FILE` is a seeded test's longer form, with 100 times the cases."""

import os

EFFORT = int(os.environ.get("TEST_EFFORT", "1"))
