"""Measure Pillow's images."""

import gc
from collections.abc import Callable
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._model.inspectors import Buffer, Contents, Inspector
from stormlog._model.records import HOST


class Images(Inspector):
    is_safe_beside_the_job = True

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        image = loaded("PIL.Image", "Image")
        if not isinstance(image, type):
            return None
        if type.__subclasscheck__(image, cls):
            return _read_image
        # Pillow gives this class no name that could be imported.
        return _read_pixels if vars(type)["__name__"].__get__(cls) == "ImagingCore" else None


def _read_image(image: object) -> Contents:
    """Pixels that lie in a mapped file take no memory of the job's own."""
    is_mapped = object.__getattribute__(image, "__dict__").get("map") is not None
    return Contents(referents={}, parts=() if is_mapped else gc.get_referents(image))


def _read_pixels(core: Any) -> Contents:
    (width, height), mode = core.size, core.mode
    # Three bands are stored as four, and so are two.
    pixel_bytes = 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
    buffer = Buffer(device=HOST, address=id(core), size_bytes=width * height * pixel_bytes)
    return Contents(buffers=[buffer], referents={})
