"""The host as a device, and how near the job is to its limits."""

from stormlog._model import series_names
from stormlog._model.records import HOST, Device, Series
from stormlog._process.host import shm
from stormlog._process.host.cgroup import read_number
from stormlog._process.host.machine import Machine

_FREE = Series(series_names.FREE, scope="device")
_CGROUP_USED = Series(series_names.CGROUP_USED, scope="device")
_CGROUP_FREE = Series(series_names.CGROUP_FREE, scope="device")
_SHM_USED = Series(series_names.SHM_USED, scope="device")
_SHM_FREE = Series(series_names.SHM_FREE, scope="device")
_OOM_KILLS = Series(series_names.OOM_KILLS, scope="device", unit="count", kind="counter")


def device_of(machine: Machine) -> Device:
    ram = machine.total_bytes()
    limit = machine.cgroup and machine.cgroup.limit_bytes
    if limit and (ram is None or limit < ram):
        return Device(name=HOST, capacity_bytes=limit, model="cgroup limit")
    return Device(name=HOST, capacity_bytes=ram, model="RAM")


def read_limits(machine: Machine) -> dict[Series, float | None]:
    readings: dict[Series, float | None] = {_FREE: machine.free_bytes()}
    kills = machine.cgroup.oom_kills() if machine.cgroup else None
    # The root cgroup keeps no count of its own.
    readings[_OOM_KILLS] = (
        read_number(machine.root / "proc/vmstat", "oom_kill") if kills is None else kills
    )
    if machine.cgroup and machine.cgroup.limit_bytes:
        used = readings[_CGROUP_USED] = machine.cgroup.used_bytes()
        readings[_CGROUP_FREE] = None if used is None else max(machine.cgroup.limit_bytes - used, 0)
    if figures := shm.used_and_free(str(machine.root / "dev/shm")):
        readings[_SHM_USED], readings[_SHM_FREE] = figures
    return readings
