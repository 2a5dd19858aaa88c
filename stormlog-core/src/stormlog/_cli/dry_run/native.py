"""Give the overlay's paths to the libraries that open files from native code."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from stormlog._cli.dry_run.overlay import Overlay
from stormlog._process.import_hooks import when_imported

# The module, the function, the position and name of its path, and what it does to the file.
_FUNCTIONS = (
    ("cv2", "imread", 0, "filename", "r"),
    ("cv2", "imwrite", 0, "filename", "w"),
    ("h5py", "File.__init__", 1, "name", "mode"),
    ("pyarrow", "OSFile", 0, "path", "mode"),
    ("pyarrow", "input_stream", 0, "source", "r"),
    ("pyarrow", "memory_map", 0, "path", "mode"),
    ("pyarrow", "output_stream", 0, "source", "w"),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", "r"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "w"),
    ("pyarrow.parquet", "read_table", 0, "source", "r"),
    ("safetensors", "safe_open", 0, "filename", "r"),
    ("safetensors", "serialize_file", 1, "filename", "w"),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg", "r"),
    ("sqlite3.dbapi2", "connect", 0, "database", "a"),
    ("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    ("tokenizers", "Tokenizer.save", 1, "path", "w"),
)


def redirect_native_code(overlay: Overlay) -> None:
    for row in _FUNCTIONS:
        when_imported(row[0], functools.partial(_wrap, overlay, *row[1:]))


def _wrap(overlay: Overlay, name: str, index: int, keyword: str, use: str, module: Any) -> None:
    *owners, attribute = name.split(".")
    # Another version may lack the function, or have a class that cannot be changed.
    with suppress(AttributeError, TypeError):
        owner = functools.reduce(getattr, owners, module)
        original: Callable[..., Any] = getattr(owner, attribute)

        def redirected(*args: Any, **kwargs: Any) -> Any:
            mode = use
            if use == "mode":
                mode = (*args[index + 1 :], kwargs.get("mode"))[0] or "r"
            if keyword in kwargs:
                kwargs[keyword] = _place(overlay, kwargs[keyword], mode)
            elif index < len(args):
                args = (*args[:index], _place(overlay, args[index], mode), *args[index + 1 :])
            return original(*args, **kwargs)

        setattr(owner, attribute, redirected)


def _place(overlay: Overlay, path: Any, mode: str) -> Any:
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    text = os.fsdecode(path)
    if text.startswith("file:"):
        name, mark, options = text.removeprefix("file:").partition("?")
        if "memory" in options:
            return path
        place = _place(overlay, unquote(name), "r" if "mode=ro" in options else mode)
        return f"file:{quote(place, safe='/:')}{mark}{options}"
    if text in ("", ":memory:") or "://" in text:
        return path
    entry = overlay.find(text)
    if mode in ("r", "rb"):
        return entry.place
    return overlay.to_replace(entry) if mode.startswith("w") else overlay.to_change(entry)
