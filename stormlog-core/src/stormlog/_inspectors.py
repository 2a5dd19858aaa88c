"""How a plugin tells Stormlog what its framework's objects hold."""

import gc
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, Literal, get_args

import attrs

Role = Literal["parameters", "gradients", "optimizer state", "activations", "other"]
ROLES: tuple[Role, ...] = get_args(Role)


@attrs.define(kw_only=True)
class Buffer:
    """One allocation. Buffers with the same `device` and `address` are counted once."""

    device: str
    address: Hashable
    size_bytes: int
    # How much of it the array shows, if that is less: a view pins the rest too.
    visible_bytes: int | None = None
    role: Role | None = None


@attrs.define(kw_only=True)
class Contents:
    """What one object pins."""

    buffers: Sequence[Buffer] = ()
    # The object whose memory `buffers` borrow. If an inspector knows it, its buffers count instead.
    base: object = None
    # The objects to follow, by attribute name. With None, all of its attributes are followed.
    referents: Mapping[str, object] | None = None
    # The autograd node that it keeps alive, which is passed back to `graph_node`.
    graph: object = None
    # The `what` of an Accumulation whose memory it keeps out of Python's sight.
    native: str | None = None


@attrs.define(kw_only=True)
class GraphNode:
    # Unique, and higher for later nodes. None for a leaf, which belongs to no one step.
    order: int | None
    buffers: Sequence[Buffer] = ()
    inputs: Sequence[object] = ()


class Inspector:
    """Measures one framework's arrays. Override what you need.

    It is called on Stormlog's thread while the job's threads wait. So it must be quick, and must
    not import a framework, wait for a device, run the user's code or keep an object.
    """

    # Attributes holding a dict whose entries users reach as attributes of the object itself.
    attribute_tables: Sequence[str] = ()

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        """The function that measures instances of `cls`, or None if the class is not yours."""
        return None

    def role(self, cls: type) -> Role | None:
        """The role of whatever instances of `cls` hold, unless a buffer gives its own."""
        return None

    def graph_node(self, node: object) -> GraphNode:
        """Describe the `graph` of a `Contents`, or one of the `inputs` of another node."""
        return GraphNode(order=None)

    def is_busy(self) -> bool:
        """Whether another thread may be freeing what you would read, as a backward pass does."""
        return False

    def native_advice(self) -> str | None:
        """What to try when the job uses this framework, and memory grows in native code."""
        return None

    def shield(self, code: CodeType) -> None:
        """Keep your compiler away from `code`, which is about to run on the job's threads."""


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, which in 3.11 can hang for good if a collection starts inside it."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    calls = (gc.disable, sys._current_frames, gc.enable)
    call: Any = vars(operator)["call"]
    try:
        # With no bytecode in between, the job never finds the collector switched off.
        return list(map(call, calls)).pop(1)  # type: ignore[no-any-return]
    except MemoryError:
        gc.enable()
        raise
