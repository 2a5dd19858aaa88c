"""A real kernel, driven as a notebook's front end drives it."""

import ast
import json
import sys
import textwrap

import attrs
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

_TIMEOUT_S = 120


@attrs.define
class Cell:
    """What a cell has shown."""

    number: int = 0
    printed: str = ""
    warned: str = ""
    value: dict | None = None
    displays: list = attrs.field(factory=list)
    errors: list = attrs.field(factory=list)
    status: str = ""

    @property
    def text(self):
        (display,) = self.displays
        return display["text/plain"]

    def take(self, kind, content):
        if kind == "execute_input":
            self.number = content["execution_count"]
        elif kind == "stream" and content["name"] == "stdout":
            self.printed += content["text"]
        elif kind == "stream":
            self.warned += content["text"]
        elif kind == "execute_result":
            self.value = content["data"]
        elif kind == "display_data":
            self.displays.append(content["data"])
        elif kind == "error":
            self.errors.append(content)


class Notebook:
    def __init__(self, manager, client, folder):
        self._manager, self._client, self.folder = manager, client, folder

    def run(self, source, *, status="ok", interrupt_after=None):
        """`interrupt_after` is what the cell prints once it is ready for that."""
        cell = Cell()

        def hear(message):
            nonlocal interrupt_after
            cell.take(message["msg_type"], message["content"])
            if interrupt_after and interrupt_after in cell.printed:
                interrupt_after = None
                self._manager.interrupt_kernel()

        reply = self._client.execute_interactive(
            textwrap.dedent(source).strip("\n"),
            output_hook=hear,
            stop_on_error=False,
            timeout=_TIMEOUT_S,
        )
        assert reply["content"]["status"] == status, cell
        return cell

    def ask(self, expression):
        """It leaves `Out` and `_` alone."""
        return ast.literal_eval(self.run(f"print(repr({expression}))").printed)


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (spec := folder / "kernels" / "this").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    command += ["--HistoryManager.hist_file=:memory:", f"--ipython-dir={folder}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    manager = KernelManager(
        kernel_name="this",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]),
        ip="127.0.0.1",
    )
    manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(_TIMEOUT_S)
        yield Notebook(manager, client, folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel):
    """With no variables but a class of 40 MiB, and `alive`, which counts its instances."""
    kernel.run("%reload_ext stormlog\n%stormlog free\n%reset -f")
    kernel.run(
        """
        import asyncio, gc, sys, time, weakref
        import numpy as np, stormlog
        from stormlog._process.host.heap import release_free_heap

        # What earlier tests left must not be freed or reused while this one measures.
        gc.collect()
        release_free_heap()
        del release_free_heap
        alive = weakref.WeakSet()

        class Model:
            def __init__(self):
                self.weights = np.ones(40 * 2**20, np.uint8)
                alive.add(self)

        def train():
            model = Model()
            return np.empty(2**60, np.uint8)
        """
    )
    return kernel
