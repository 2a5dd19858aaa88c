"""Parts of the standard library, as they were before the job could patch them.

Our threads must not use up a test's mocked answers, read its frozen clock or write to its disk.
"""

import os
import time
from builtins import open  # noqa: UP029 - the job may patch `builtins.open`
from types import SimpleNamespace
from typing import TYPE_CHECKING

__all__ = ["open", "os", "time"]

if not TYPE_CHECKING:
    time = SimpleNamespace(**vars(time))
    os = SimpleNamespace(**vars(os) | {"path": SimpleNamespace(**vars(os.path))})
