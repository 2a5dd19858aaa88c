"""What `inspect` is asked, what it finds inside one holder, and what changed since it last did."""

from typing import Literal

import attrs

from stormlog._model.observations import DeviceContents

DEFAULT_ROWS, MOST_ROWS = 15, 1000
GARBAGE_NAME = "(garbage in reference cycles)"

ChangeKind = Literal["grown", "shrunk", "new", "gone"]


@attrs.frozen(kw_only=True)
class Question:
    # None asks about the whole process.
    holder: str | None = None
    top: int = DEFAULT_ROWS


@attrs.frozen(kw_only=True)
class Member:
    """A holder, or one of its children, with all that it leads to."""

    name: str
    type: str
    bytes: int
    # Those bytes by device.
    devices: dict[str, int] = attrs.field(hash=False)
    items: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    arrays: int = 0
    # The storage that is counted here, and how much its arrays show of any storage.
    array_bytes: int = 0
    visible_bytes: int = 0
    gradient_bytes: int = 0
    saved_bytes: int = 0
    opaque_objects: int = 0
    # Of `bytes`, what something outside the holder keeps too. None if that was not measured.
    shared_bytes: int | None = None
    # Another name of the very same object.
    same_as: str | None = None
    partial: bool = False
    upper_bound: bool = False


@attrs.frozen(kw_only=True)
class Total:
    """Of several children: those of one type, or those that changed in one way."""

    name: str
    count: int
    bytes: int


@attrs.frozen(kw_only=True)
class HolderContents(Member):
    """Its `bytes` are the sum of its children's, `other_bytes` and `own_bytes`."""

    # The largest first.
    children: tuple[Member, ...] = ()
    other_children: int = 0
    other_bytes: int = 0
    # In no child, such as a dict's table and keys, or an array's data.
    own_bytes: int = 0
    # Part of `own_bytes`: the user's variables that lie below the children, and the largest.
    variable_bytes: int = 0
    variables: tuple[Member, ...] = ()
    # Of all the children.
    types: tuple[Total, ...] = ()


@attrs.frozen(kw_only=True)
class Change:
    name: str
    kind: ChangeKind
    bytes: int


@attrs.frozen(kw_only=True)
class Changes:
    """Since the last look at the same device or holder."""

    # None for a holder.
    device: str | None = None
    ago_s: float
    # Of the whole, if both looks measured it.
    bytes: int | None
    items: int | None = None
    largest: tuple[Change, ...] = ()
    # By kind, with those that `largest` leaves out.
    totals: tuple[Total, ...] = ()


@attrs.frozen(kw_only=True)
class Answer:
    devices: tuple[DeviceContents, ...] = ()
    holder: HolderContents | None = None
    changes: tuple[Changes, ...] = ()
    notes: tuple[str, ...] = ()
    # Why the name that was asked for leads to nothing, and the names that are like it.
    unknown: str | None = None
    near: tuple[str, ...] = ()
