"""How a plugin tells Stormlog what its framework's objects hold."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Literal, get_args

import attrs

from stormlog._model.events import Settings

Role = Literal["parameters", "gradients", "optimizer state", "activations", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
# The ways of saving memory that advice must not name if the job uses them already.
Technique = Literal["checkpointing", "low_precision", "sharding", "accumulation", "offloading"]


@attrs.define(kw_only=True)
class Buffer:
    """One allocation. Buffers with the same `device` and `address` are counted once."""

    device: str
    address: Hashable
    size_bytes: int
    # How much of it the array shows, if that is less: a view pins the rest too.
    visible_bytes: int | None = None
    role: Role | None = None
    # The address only tells arrays apart, so another may have the same memory.
    may_be_shared: bool = False
    # These three describe a part of a peak. They are worth their cost only for a large buffer.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    # The (file, line, function) of the Python calls that made it, innermost first.
    made_by: tuple[tuple[str, int, str], ...] = ()

    def __attrs_post_init__(self) -> None:
        # A bad value must fail here, in its own plugin's call, and not in the middle of a census.
        hash((self.device, self.address))
        self.size_bytes = int(self.size_bytes)
        self.visible_bytes = self.visible_bytes and int(self.visible_bytes)


@attrs.define(kw_only=True)
class Contents:
    """What one object pins."""

    buffers: Sequence[Buffer] = ()
    # The object whose memory `buffers` borrow. If an inspector knows it, its buffers count instead.
    base: object = None
    # The objects to follow, by attribute name. With None, all of its attributes are followed.
    referents: Mapping[str, object] | None = None
    # Objects that count as a part of it, and get no names of their own.
    parts: Iterable[object] = ()
    # The autograd node that it keeps alive, which is passed back to `graph_node`.
    graph: object = None
    # The `what` of an Accumulation whose memory it keeps out of Python's sight.
    native: str | None = None


@attrs.define(kw_only=True)
class Column:
    """A part of a table that users know by name."""

    key: object = None
    # The key may have come from a table's cells, as after `pivot`, and so may be a secret.
    key_is_data: bool = False
    # The object that has its data. If that has other columns' too, `own_bytes` is this one's share.
    value: object
    own_bytes: int | None = None
    dtype: str
    length: int
    # The Python objects in its cells.
    items: Iterable[object] = ()


@attrs.define(kw_only=True)
class Outline:
    """What `inspect` shows of an array or a table."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    # They are named as `table[key]`, `table.attribute` and `array[position]`.
    columns: Sequence[Column] = ()
    attributes: Mapping[str, Column] = attrs.field(factory=dict)
    items: Iterable[object] = ()


@attrs.define(kw_only=True)
class GraphNode:
    # Unique, and higher for later nodes. None for a leaf, which belongs to no one step.
    order: int | None
    buffers: Sequence[Buffer] = ()
    inputs: Sequence[object] = ()
    # Python objects that it keeps alive. The arrays that only these lead to count as saved.
    kept: Sequence[object] = ()
    # Containers in which it keeps arrays. Those count as activations even if the job names them.
    stores: Sequence[object] = ()
    techniques: Sequence[Technique] = ()
    # Some of what it saved could not be read.
    is_partial: bool = False


class Inspector:
    """Measures one framework's arrays. Override what you need.

    It is called in a frozen copy of the job, which has no other thread and no open file. So it must
    not import, wait, call a device's driver or run the user's code. Nothing that it stores lasts.
    """

    # Attributes holding a dict whose entries users reach as attributes of the object itself.
    attribute_tables: Sequence[str] = ()
    # Its readers keep the GIL, and read nothing that native code changes without it. Only then are
    # they called in a running job of which no copy can be made.
    is_safe_beside_the_job = False

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        """The function that measures instances of `cls`, or None if the class is not yours."""
        return None

    def shape(self, array: object) -> tuple[int, ...] | None:
        """Of an object that one of your readers measures. Only named ones are asked about."""
        return None

    def outline(self, array: object) -> Outline | None:
        """Of an object that one of your readers measures, if `inspect` lists it or looks inside."""
        return None

    def allocation_stacks(self) -> Mapping[tuple[str, Hashable], tuple[tuple[str, int, str], ...]]:
        """Each `Buffer.made_by` by device and address, if an allocator knows them all at once."""
        return {}

    def role(self, cls: type) -> Role | None:
        """The role of whatever instances of `cls` hold, unless a buffer gives its own."""
        return None

    def technique_reader(self, cls: type) -> Callable[[object], Iterable[Technique]] | None:
        """The function that says which techniques an instance of `cls` proves to be in use."""
        return None

    def settings_reader(self, cls: type) -> Callable[[object], Iterable[Settings]] | None:
        """The function that reads what a remedy needs to know of an instance of `cls`."""
        return None

    def graph_node(self, node: object) -> GraphNode:
        """Describe the `graph` of a `Contents`, or one of the `inputs` of another node."""
        return GraphNode(order=None)

    def shield(self, code: CodeType) -> None:
        """Keep your compiler away from `code`, which is about to run on the job's threads."""
