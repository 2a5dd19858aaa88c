"""Generate what the hosts of a cluster would write, each with a watcher above a launcher."""

import json

import attrs

from stormlog._model.events import Ended, ProcessSeen
from stormlog._model.format import RUN_FILE, Closed, Header, Manifest, Placement, converter
from stormlog._storage.write.writer import Writer
from stormlog.plugin import Device, DeviceSeen, Series

MIB, GIB = 2**20, 2**30
EPOCH_S = 1_700_000_000.0
SECONDS = 60


class Process:
    def __init__(self, folder, manifest, start_s):
        self.manifest, self.start_s, self.end_s = manifest, start_s, start_s
        self._writer = Writer(folder, manifest)

    def samples(self, series, level, *, until_s=SECONDS, plugin="test"):
        """`level` is a number, or a function of the true time."""
        for tick in range(round(self.start_s * 10), round(until_s * 10)):
            value = level(tick / 10) if callable(level) else level
            self.sample(tick / 10, series, value, plugin)
        self._writer.flush(0)
        return self

    def sample(self, time_s, series, value, plugin="test"):
        self._writer.add_samples(time_s - self.start_s, plugin, {series: value}, repeat=True)
        self.end_s = max(self.end_s, time_s)

    def event(self, time_s, event, plugin="test"):
        self._writer.add_event(time_s - self.start_s, plugin, event)
        self._writer.flush(0)
        self.end_s = max(self.end_s, time_s)
        return self

    def close(self):
        return self.event(self.end_s, Closed())


class Host:
    def __init__(
        self,
        folder,
        name="node0",
        *,
        job="slurm-1",
        clock_ahead_s=0.0,
        on_disk=False,
        interval_s=0.1,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        header = Header(run_id=job or name, job=job)
        (folder / RUN_FILE).write_text(json.dumps(converter.unstructure(header)))
        self._folder = folder
        self._manifest = Manifest(
            run_id=header.run_id,
            writer="watcher",
            host=name,
            pid=1,
            command="torchrun train.py",
            interval_s=interval_s,
            started_unix_s=EPOCH_S + clock_ahead_s,
            started_monotonic_s=0.0,
            boot_id=name,
            ahead_of_disk_s=clock_ahead_s if on_disk else None,
        )
        self.watcher = Process(folder, self._manifest, 0.0)
        self.launcher = self.process(2, parent_pid=1)

    def process(self, pid, *, parent_pid=2, start_s=0.0, place=None):
        birth = round(start_s * 100)
        manifest = attrs.evolve(
            self._manifest,
            writer="recorder",
            pid=pid,
            parent_pid=parent_pid,
            birth=birth,
            placement=place,
            started_unix_s=self._manifest.started_unix_s + start_s,
            started_monotonic_s=start_s,
        )
        seen = ProcessSeen(pid=pid, parent_pid=parent_pid, command=f"python {pid}", birth=birth)
        self.watcher.event(start_s, seen)
        return Process(self._folder, manifest, start_s).samples(
            Series("python_modules"), 9, until_s=start_s + 0.2
        )

    def rank(self, rank, of, *, level=GIB, pid=None, start_s=0.0, until_s=SECONDS, restart=0):
        place = Placement(rank=rank, world_size=of, restart=restart, given_by="RANK")
        process = self.process(pid or 100 + rank, start_s=start_s, place=place)
        return process.samples(Series("anonymous_bytes"), level, until_s=until_s)

    def gpu(self, index):
        device = Device(name=f"nvml:{index}", capacity_bytes=80 * GIB, uuid=self._uuid(index))
        self.watcher.event(0, DeviceSeen(device=device), "cuda")
        used = Series("used_bytes", device.name, scope="device")
        self.watcher.samples(used, 300 * MIB, plugin="cuda")

    def use(self, process, index, *, live=None, outside=500 * MIB):
        """Without `live` it has only a context there."""
        driver = Series("driver_bytes", f"nvml:{index}", pid=process.manifest.pid)
        extra = outside if callable(outside) else lambda time_s: outside
        self.watcher.samples(driver, lambda time_s: extra(time_s) + (live or 0), plugin="cuda")
        if live:
            device = Device(name=f"cuda:{index}", capacity_bytes=80 * GIB, uuid=self._uuid(index))
            process.event(0, DeviceSeen(device=device), "torch")
            for name in ("allocated_bytes", "reserved_bytes"):
                process.samples(Series(name, device.name), live, plugin="torch")

    def _uuid(self, index):
        return f"GPU-{self._manifest.host}-{index}"

    def end(self, exit_code=0, time_s=SECONDS):
        self.launcher.event(time_s, Closed())
        self.watcher.event(time_s, Ended(exit_code=exit_code)).close()
