"""Whether this is a free-threaded build of Python.

There the job's threads never stand still for us, so we read none of its objects or frames and leave
its garbage collector alone. That holds with `PYTHON_GIL=1` too, as objects are laid out otherwise.
"""

import sys

# Windows has no `sys.abiflags`, and `sysconfig` would be one more import in the job.
IS_FREE_THREADED = "free-threading build" in sys.version
REASON = "Stormlog cannot safely read a job's objects on a free-threaded build of Python"
