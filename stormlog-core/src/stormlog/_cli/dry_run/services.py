"""Keep a script from starting programs, uploading, and opening a run with an experiment tracker."""

import functools
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from stormlog._base.errors import StormlogError
from stormlog._model.source import user_location
from stormlog._process.import_hooks import when_imported

_OFFLINE = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # It downloads from native code, which cannot see the overlay.
    "HF_HUB_DISABLE_XET": "1",
    "NEPTUNE_MODE": "debug",
    "WANDB_MODE": "disabled",
}
_NOTHING = [sys.executable, "-I", "-S", "-c", ""]
_POPEN = inspect.signature(subprocess.Popen.__init__)


class Services:
    def __init__(self) -> None:
        self._skipped_at: dict[str, None] = {}

    def notes(self) -> Iterator[str]:
        if self._skipped_at:
            yield f"The programs that are started at {', '.join(self._skipped_at)} were not run."

    def install(self, *, is_confined: bool) -> None:
        os.environ.update(_OFFLINE)
        self._skip_programs(is_confined)
        sys.addaudithook(_audit)
        for name in ("httpx", "httpx2"):
            when_imported(name, _guard_httpx)
        when_imported("aiohttp", _guard_aiohttp)
        when_imported("wandb", _disable_wandb)
        when_imported("mlflow.tracking._tracking_service.utils", _divert_mlflow)
        for name in ("torch.utils.tensorboard", "tensorboardX"):
            when_imported(name, _skip_graphs)
        # TensorBoard then writes with Python's `open`, and not with TensorFlow's.
        sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")

    def _skip(self, _command: object = None) -> int:
        if location := user_location():
            self._skipped_at[str(location)] = None
        return 0

    def _skip_programs(self, is_confined: bool) -> None:
        """One whose output is read, as `git describe`, runs if the kernel guards the files."""
        start = subprocess.Popen.__init__

        @functools.wraps(start)
        def start_or_skip(*args: Any, **kwargs: Any) -> None:
            given = _POPEN.bind(*args, **kwargs).arguments
            if not (is_confined and given.get("stdout") == subprocess.PIPE):
                self._skip()
                given.update(args=_NOTHING, shell=False, executable=None, cwd=None)
            start(given.pop("self"), given.pop("args"), **given)

        subprocess.Popen.__init__ = start_or_skip  # type: ignore[method-assign]
        os.system = self._skip  # type: ignore[assignment]


def _check_request(method: str, url: object) -> None:
    # Hugging Face's hub takes one of its questions as a POST.
    if method.upper() not in ("GET", "HEAD", "OPTIONS") and "/paths-info/" not in str(url):
        raise StormlogError(
            f"An estimate sends nothing, and this is a {method.upper()} request to"
            f" {urlsplit(str(url)).hostname}. Switch off the script's uploads and reports."
        )


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "http.client.send" and isinstance(args[1], bytes):
        if args[1].startswith((b"POST ", b"PUT ", b"PATCH ", b"DELETE ")):
            method, path = args[1].decode("latin-1").split(" ", 2)[:2]
            _check_request(method, f"//{args[0].host}{path}" if path[:1] == "/" else path)
    elif event == "os.exec":
        raise StormlogError("The script turns into another program. Estimate that one instead.")


def _before(kind: Any, name: str, check: Callable[..., None]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(kind, name, checked)


def _guard_httpx(httpx: Any) -> None:
    with suppress(AttributeError):
        for client in (httpx.Client, httpx.AsyncClient):
            _before(
                client, "send", lambda request, **_: _check_request(request.method, request.url)
            )


def _guard_aiohttp(aiohttp: Any) -> None:
    with suppress(AttributeError):
        _before(aiohttp.ClientSession, "_request", lambda *args, **_: _check_request(*args[:2]))


def _disable_wandb(wandb: Any) -> None:
    """An argument would overrule the variable."""
    with suppress(AttributeError):
        start = wandb.init
        wandb.init = lambda *args, **kwargs: start(*args, **kwargs | {"mode": "disabled"})
        wandb.login = lambda *_, **__: True


def _skip_graphs(board: Any) -> None:
    """To draw one it would trace the model, which takes real tensors."""
    with suppress(AttributeError):
        board.SummaryWriter.add_graph = lambda *_, **__: None


def _divert_mlflow(utils: Any) -> None:
    """A server's address gives way to a store in the overlay, whoever asks for it."""
    with suppress(AttributeError):
        registry = utils._tracking_store_registry
        get_store = registry.get_store

        def get_local_store(store_uri: Any = None, *args: Any, **kwargs: Any) -> Any:
            uri = store_uri or utils.get_tracking_uri()
            is_local = urlsplit(uri).scheme in ("", "file", "sqlite")
            return get_store(uri if is_local else "sqlite:///mlflow.db", *args, **kwargs)

        registry.get_store = get_local_store
