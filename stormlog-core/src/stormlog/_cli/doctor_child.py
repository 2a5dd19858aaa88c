"""Examine this machine for `doctor`. Each plugin is asked in a child process, where it may crash.

Run as a module, this is that child: `python -m stormlog._cli.doctor_child PLUGIN FILE [check]`.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import attrs

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._base.errors import describe
from stormlog._model.format import converter
from stormlog._model.records import Device
from stormlog._plugins.discovery import Plugin, discover

_TIMEOUT_S = 120.0
_NEXT_DEVICE = "\n== stormlog: next device ==\n"
# A healthy run also logs "Loaded cuDNN version 90300" and "Successfully opened ... libcudnn.so".
_MISMATCH = re.compile(
    r"cudnn.*(?:incompatib|compiled (?:with|against)|mismatch|LOADING_FAILED)"
    r"|(?:not|unable to|failed to) (?:load|open|locate).*libcudnn|undefined symbol.*cudnn"
    r"|libcudnn.*(?:cannot open|undefined symbol)",
    re.IGNORECASE,
)
_STARVED = re.compile(r"CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED")
# XLA logs this when it cannot make a cuDNN handle, whatever the reason.
_FREE = re.compile(r"Memory usage: (\d+) bytes free")
_TOO_LITTLE_BYTES = 256 * 2**20
_VERDICTS = {
    "cudnn_mismatch": "The cuDNN that was loaded is not the one the framework was built for."
    " Take other copies off LD_LIBRARY_PATH, or install the matching version.",
    "out_of_memory": "The device has too little free memory. See what else runs on it.",
    "failed": "The device is listed, but does not work.",
}


@attrs.define(kw_only=True)
class Check:
    # works, cudnn_mismatch, out_of_memory or failed
    verdict: str
    error: str | None = None
    advice: str | None = None


@attrs.define(kw_only=True)
class Examination:
    plugin: str
    devices: list[Device] = attrs.field(factory=list)
    limitations: list[str] = attrs.field(factory=list)
    checks: dict[str, Check] = attrs.field(factory=dict)
    error: str | None = None


def examine(plugin: Plugin, *, check: bool) -> Examination:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-m", __name__, plugin.name, str(answer), *["check"] * check]
        try:
            child = subprocess.run(
                command,
                # In the user's folder, `-m` would import their random.py or queue.py.
                cwd=folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
                check=False,
            )
            log, code = child.stderr.decode(errors="replace"), child.returncode
            crash = signal.strsignal(-code) if code < 0 else f"exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            log, crash = "", f"no answer within {_TIMEOUT_S:g} s"
        found = Examination(plugin=plugin.name)
        if answer.exists():
            found = converter.structure(json.loads(answer.read_text()), Examination)
    if crash:
        found.error = f"its process died: {crash}"
    # One device's log is no evidence about another.
    shared, *logs = log.split(_NEXT_DEVICE)
    own_logs = dict(zip(found.checks, logs, strict=False))
    for name, result in found.checks.items():
        if result.verdict != "works":
            error = result.error or found.error or ""
            found.checks[name] = _diagnose(error, shared + own_logs.get(name, ""))
    return found


def _environment() -> dict[str, str]:
    """Ours, with search paths that still hold in another folder."""
    return os.environ | {
        name: os.pathsep.join(map(os.path.abspath, os.environ[name].split(os.pathsep)))
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
        if os.environ.get(name)
    }


def _diagnose(error: str, log: str) -> Check:
    # Both faults raise "cuDNN failed to initialize". Only the log before it tells them apart.
    evidence = f"{error}\n{log}"
    free = _FREE.search(evidence)
    if _MISMATCH.search(evidence):
        verdict = "cudnn_mismatch"
    elif parse_oom(evidence) or _STARVED.search(evidence):
        verdict = "out_of_memory"
    else:
        verdict = "out_of_memory" if free and int(free[1]) < _TOO_LITTLE_BYTES else "failed"
    return Check(verdict=verdict, error=error.strip()[:500], advice=_VERDICTS[verdict])


def _answer(name: str, file: str, check: bool) -> None:
    found = Examination(plugin=name)

    def save() -> None:
        Path(file).write_text(json.dumps(converter.unstructure(found)))

    others = {point.name for point in metadata.entry_points(group="stormlog")} - {name}
    plugin = next(plugin for plugin in discover(others) if plugin.name == name)
    try:
        found.devices = plugin.answers("stormlog_devices", Device)
        save()
        found.limitations = plugin.answers("stormlog_limitations", str)
    except Exception as error:  # noqa: BLE001 - a plugin's code
        found.error = describe(error)
    for device in found.devices if check and "stormlog_check_device" in plugin.hooks else ():
        # Saved first, so that a crash is put down to this device.
        result = found.checks[device.name] = Check(verdict="failed")
        save()
        os.write(2, _NEXT_DEVICE.encode())
        try:
            plugin.call("stormlog_check_device", device=device)
            result.verdict = "works"
        except Exception as error:  # noqa: BLE001 - what the check is for
            result.error = describe(error)
    save()


if __name__ == "__main__":
    _answer(sys.argv[1], sys.argv[2], "check" in sys.argv[3:])
    # A framework's teardown is slow, and on a broken driver it may crash.
    os._exit(0)
