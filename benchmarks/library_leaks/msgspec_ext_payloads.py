# The MessagePack decoder, in C, never drops its reference to the bytes of an extension value.
# After https://github.com/msgspec/msgspec/pull/1109.
# expect: leak needs=msgspec==0.21.1 cause=native library=msgspec
# fixed: msgspec==0.22.0
import time
from array import array

from msgspec import msgpack

embedding = array("f", range(24_000))
message = msgpack.encode({"id": 7, "embedding": msgpack.Ext(1, embedding.tobytes())})


def handle(message):
    request = msgpack.decode(message)  # blame
    vector = array("f", request["embedding"].data)
    return msgpack.encode({"id": request["id"], "head": vector[:8].tolist()})


end = time.monotonic() + 12
while time.monotonic() < end:
    handle(message)
    time.sleep(0.004)
