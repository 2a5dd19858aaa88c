"""Turn what nvidia-smi said of each GPU, in either of its forms, into a recording's records."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from stormlog._model import series_names
from stormlog._model.events import DeviceSeen
from stormlog._model.file_events import Listed, ProcessesListed
from stormlog._model.records import Device, Series
from stormlog._readers.smi_clock import steady
from stormlog._storage.read.draft import Draft

_MOST_NOTES = 3
_MOST_LISTED = 50


@attrs.frozen(kw_only=True)
class Gpu:
    """Its readings, in the order of the file. NaN is unknown."""

    device: Device
    unix_s: Any
    # By the name of the series.
    sizes: dict[str, Any]
    host: str = ""
    # For each process's id and name: the readings that list it, and its sizes in them.
    processes: dict[tuple[int, str], tuple[Any, Any]] = attrs.field(factory=dict)


def filled_in(unix_s: Any) -> Any:
    """A row whose time cannot be read lies between its neighbours."""
    known, rows = np.isfinite(unix_s), np.arange(len(unix_s))
    return np.interp(rows, rows[known], unix_s[known]) if known.any() else np.zeros_like(unix_s)


def add_gpus(draft: Draft, gpus: Sequence[Gpu], *, is_local: bool) -> None:
    """`is_local` if the times name no zone."""
    gpus = sorted(gpus, key=lambda gpu: (gpu.host, len(gpu.device.name), gpu.device.name))
    clocks = [steady(gpu.unix_s, gpu.sizes[series_names.USED], is_local=is_local) for gpu in gpus]
    draft.started_unix_s = min(float(clock.unix_s.min()) for clock in clocks)
    if not draft.started_unix_s:
        draft.note("It has no times that could be read, so only its peaks are known.")
    if all(np.isnan(gpu.sizes[series_names.USED]).all() for gpu in gpus):
        draft.note("The device gave no figure for its memory in any row.")
    # The GPUs share one clock.
    for note in max((clock.notes for clock in clocks), key=len)[:_MOST_NOTES]:
        draft.note(note)
    is_joined = any(clock.logs.any() for clock in clocks)
    for gpu, clock in zip(gpus, clocks, strict=True):
        times_s = (clock.unix_s - draft.started_unix_s).round(3)
        for log in np.unique(clock.logs):
            host = f"{gpu.host} log {log + 1}".strip() if is_joined else gpu.host
            _add(draft, gpu, host, np.where(clock.logs == log, times_s, np.nan))


def _add(draft: Draft, gpu: Gpu, host: str, times_s: Any) -> None:
    name = gpu.device.name
    draft.event(DeviceSeen(device=gpu.device), host=host)
    for what, sizes in gpu.sizes.items():
        draft.samples(Series(what, name, scope="device"), times_s, sizes, host=host)

    own = np.flatnonzero(np.isfinite(times_s))
    used = gpu.sizes[series_names.USED]
    peak = own[::-1][np.nan_to_num(used[own][::-1]).argmax()]
    listed = []
    for (pid, program), (rows, sizes) in gpu.processes.items():
        for size in sizes[rows == peak]:
            listed.append(Listed(pid=pid, program=program, bytes=_known(size)))
        # One that has left holds nothing.
        gone = np.setdiff1d(rows[np.isfinite(sizes)] + 1, [*rows, len(times_s)])
        series = Series(series_names.NEIGHBOUR, name, scope="device", pid=pid)
        draft.samples(series, times_s[np.append(rows, gone)], np.append(sizes, gone * 0), host=host)
    if listed:
        listed.sort(key=lambda process: -(process.bytes or 0))
        event = ProcessesListed(
            time_s=float(times_s[peak]),
            device=name,
            used_bytes=_known(used[peak]),
            processes=tuple(listed[:_MOST_LISTED]),
        )
        draft.event(event, host=host)


def _known(size: float) -> int | None:
    return None if np.isnan(size) else int(size)
