# A CIMultiDict, in C, never drops its reference to the lower-case copy of a key that was read.
# After https://github.com/aio-libs/multidict/pull/1133.
# expect: leak needs=multidict==6.3.2 cause=native library=multidict
# fixed: multidict==6.4.2
import time

from multidict import CIMultiDict

RECEIVED = {f"X-Forwarded-Feature-Flag-{number}": "on" for number in range(30)}


def forward():
    incoming, outgoing = CIMultiDict(RECEIVED), CIMultiDict()  # blame
    for name, value in incoming.items():  # blame
        outgoing.add(name, value)
    return outgoing


end = time.monotonic() + 12
while time.monotonic() < end:
    for _ in range(40):
        forward()
    time.sleep(0.008)
