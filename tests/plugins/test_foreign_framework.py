"""A framework that Stormlog has never heard of gets all that our own do."""

import numpy as np
import pytest

import stormlog
from stormlog.plugin import Buffer, Contents, Inspector, hookimpl
from stormlog.testing import registered
from support import MIB


class Block:
    pass


class Blocks(Inspector):
    def reader(self, cls):
        return self.read if cls is Block else None

    def read(self, block):
        return Contents(buffers=[Buffer(device="acme:0", address=id(block), size_bytes=2**30)])

    @hookimpl
    def stormlog_inspectors(self):
        return [self]


FAULTS = {
    "reader raises": ("reader", lambda cls: 1 / 0),
    "reader exits": ("reader", lambda cls: exit(3)),
    "reader gives no function": ("reader", lambda cls: cls is Block or None),
    "role raises": ("role", lambda cls: 1 / 0),
    "no tables": ("attribute_tables", None),
    "read gives a number": ("read", lambda block: 5),
    "no size": (
        "read",
        lambda _: Contents(buffers=[Buffer(device="", address=1, size_bytes=None)]),
    ),
    "parts raise": ("read", lambda block: Contents(parts=(1 / 0 for _ in "a"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_inspector_costs_no_other_plugin_its_holder(fault):
    broken, things = Blocks(), [Block(), np.ones(64 * MIB, "u1")]
    setattr(broken, *FAULTS[fault])
    with registered(broken, "acme"):
        inventory = stormlog.inspect()
    assert "Plugin acme failed on some objects" in inventory.notes[0]
    (host,) = (contents for contents in inventory.devices if contents.device == "host")
    (holder,) = (holder for holder in host.holders if (holder.name or "").startswith("things"))
    assert holder.array_bytes == things[1].nbytes
