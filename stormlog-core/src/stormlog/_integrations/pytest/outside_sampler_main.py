"""The process of an OutsideSampler. It runs as a script, with no site packages.

A byte on standard input starts a watch and the next ends it. Each is answered with the highest
resident size that the watch has seen.
"""

import os
import sys
from select import select

_INTERVAL_S = 0.0005


def _serve(statm: int) -> None:
    page_bytes = os.sysconf("SC_PAGE_SIZE")

    def resident() -> int:
        return int(os.pread(statm, 64, 0).split()[1]) * page_bytes

    while os.read(0, 1):
        os.write(1, b"%d" % (highest := resident()))
        while not select([0], [], [], _INTERVAL_S)[0]:
            highest = max(highest, resident())
        os.read(0, 1)
        os.write(1, b"%d" % highest)


if __name__ == "__main__":
    opened = os.open(f"/proc/{sys.argv[1]}/statm", os.O_RDONLY)
    # As an orphan it is not among the children that a test may count, wait for or kill.
    if not os.fork():
        _serve(opened)
