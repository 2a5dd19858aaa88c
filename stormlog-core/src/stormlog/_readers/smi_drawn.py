"""Gather the tables that plain `nvidia-smi` draws, from among the other lines of a text."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import attrs
import numpy as np

from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._model.records import Device
from stormlog._readers.log_lines import Line
from stormlog._readers.smi_gpus import Gpu, add_gpus, filled_in
from stormlog._readers.smi_table import unix_s
from stormlog._storage.read.draft import Draft

FORMAT_NAME = "nvidia-smi table"

_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_DATE = re.compile(r"[A-Z][a-z]{2} ([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d) (\d{4})$")
# These are for lines without their outer borders, and with single spaces.
_BANNER = re.compile(r"NVIDIA-SMI \d")
_GPU = re.compile(r"(\d{1,4})\.? ([^|]+?)(?: (?:On|Off|N/A|WDDM|TCC|MCDM))? ?\| ?[\dA-Fa-f]+:\w\w:")
_MEMORY = re.compile(r"(\d{1,9}) ?Mi?B ?/ ?(\d{1,9}) ?Mi?B")
_INSTANCE = re.compile(r"(\d{1,4}) (\d{1,4}) \d{1,4} (\d{1,4}) \|")
_PROCESSES = re.compile(r"(?:Compute p|P)rocesses:")
_PROCESS = re.compile(
    r"(?P<gpu>\d{1,4})\.? (?:(?P<instance>\d{1,4}|N/A) (?:\d{1,4}|N/A) )?(?P<pid>\d{1,10}) "
    r"(?:[CGMO](?:\+[CGMO])* )?(?:(?P<program>.*) )??(?:(?P<size>\d{1,9}) ?Mi?B|N/A)$"
)
# A process may put its command line, and so a secret, in its name.
_OPTIONS = re.compile(r"(?: -|--| ?(?<!\S)\S*(?:=|://)).*")
# What a container starts first, and uses no GPU.
_INIT = re.compile(
    r"(?:\S*[-_])?(?:init|tini|tini-static|sh|bash|sleep|tail|pause|systemd)(?: .*)?"
)
_LONGEST_LINE = 500
_MOST_GPUS, _MOST_PROCESSES = 4096, 10_000
# Fewer tables, or tables of a shorter time, say nothing of the job in whose log they stand.
_LOOP_TABLES, _LOOP_S = 3, 30


@attrs.define
class _Readings:
    model: str | None
    total: float = 0.0
    # Pairs of a time and a size, and for each process pairs of a reading's number and a size.
    levels: "array[float]" = attrs.field(factory=partial(array, "d"))
    processes: "dict[tuple[int, str], array[float]]" = attrs.field(factory=dict)


@attrs.define
class _Table:
    """The one that is being read."""

    unix_s: float = math.nan
    # Its devices so far, by a GPU's index and the id of a MIG instance.
    devices: dict[tuple[str, str | None], _Readings] = attrs.field(factory=dict)
    # A GPU's memory is on the line below its index and model.
    above: re.Match[str] | None = None
    is_at_processes: bool = False
    is_open: bool = False


class Tables:
    def __init__(self) -> None:
        self.count = 0
        self.first_line = 0
        self._lines = 0
        self._gpus: dict[tuple[str, str], _Readings] = {}
        self._process_count = 0
        self._is_damaged = self._has_begun = self._all_are_pid_1 = False
        # Each of a launcher's tasks draws its own.
        self._tables: dict[str, _Table] = defaultdict(_Table)

    def may_be_in(self, text: str) -> bool:
        """For each block of the text in turn. A table may end in the block after its start."""
        goes_on, self._has_begun = self._has_begun, "NVIDIA-SMI" in text or "Memory-Usage" in text
        return goes_on or self._has_begun

    def are_the_subject(self, line_count: int) -> bool:
        """A job often draws one before it starts, and that shows nothing of its peak."""
        times_s = [np.array(gpu.levels[::2]) for gpu in self._gpus.values()]
        is_loop = any(len(own) >= _LOOP_TABLES and own[-1] - own[0] >= _LOOP_S for own in times_s)
        return is_loop or (self.count > 0 and line_count <= 2 * self._lines)

    def read(self, lines: Iterable[Line]) -> None:
        for number, origin, raw in lines:
            if not (text := " ".join(raw[:_LONGEST_LINE].split()).strip("| ")):
                continue
            host = origin.host or ("" if origin.rank is None else f"rank {origin.rank}")
            if host not in self._tables and len(self._tables) >= _MOST_GPUS:
                continue
            self._lines += self._take(text, host)
            self.first_line = self.first_line or number * bool(self.count)

    def _take(self, text: str, host: str) -> bool:
        """Whether the line is part of a table."""
        table = self._tables[host]
        if text.startswith(("+--", "---", "===")):
            # The list of processes comes last, and has a rule of "=" below its titles.
            if table.is_at_processes and "=" not in text:
                table.is_open = table.is_at_processes = False
        elif date := _DATE.search(text):
            self._begin(host, _unix_s(date))
        elif _BANNER.match(text):
            self._begin(host, math.nan if table.devices else table.unix_s).is_open = True
        elif gpu := _GPU.match(text):
            if (gpu[1], None) in table.devices:
                table = self._begin(host, math.nan)
            table.above, table.is_open = gpu, True
        elif table.above and text.count("|") == 2:
            (index, model), table.above = table.above.groups(), None
            self.count += not table.devices
            self._add(host, (index, None), f"nvml:{index}", model, text)
        elif table.devices and (instance := _INSTANCE.match(text)):
            # Compute instances of one GPU instance share its memory.
            if (key := (instance[1], instance[2])) not in table.devices:
                self._add(host, key, f"nvml:{instance[1]}.{instance[3]}", None, text)
        elif table.devices and _PROCESSES.match(text):
            table.is_at_processes = True
        elif table.is_at_processes and (process := _PROCESS.match(text)):
            self._add_process(table, process)
        else:
            return table.is_open and "|" in text
        return True

    def _begin(self, host: str, unix_s: float) -> _Table:
        self._is_damaged |= bool(self._tables[host].above)
        self._tables[host] = _Table(unix_s)
        return self._tables[host]

    def _add(
        self, host: str, key: tuple[str, str | None], name: str, model: str | None, text: str
    ) -> None:
        if (host, name) not in self._gpus and len(self._gpus) >= _MOST_GPUS:
            self._is_damaged = True
            return
        table, memory = self._tables[host], _MEMORY.search(text)
        gpu = table.devices[key] = self._gpus.setdefault((host, name), _Readings(model))
        gpu.levels.extend((table.unix_s, int(memory[1]) * MIB if memory else math.nan))
        gpu.total = max(gpu.total, int(memory[2]) * MIB if memory else 0)

    def _add_process(self, table: _Table, row: re.Match[str]) -> None:
        devices, key = table.devices, (int(row["pid"]), _OPTIONS.sub("", row["program"] or ""))
        gpu = devices.get((row["gpu"], row["instance"])) or devices.get((row["gpu"], None))
        if gpu is None or (key not in gpu.processes and self._process_count >= _MOST_PROCESSES):
            self._is_damaged = True
            return
        self._process_count += key not in gpu.processes
        sizes, reading = gpu.processes.setdefault(key, array("d")), len(gpu.levels) // 2 - 1
        is_repeated = bool(sizes) and sizes[-2] == reading
        if key[0] == 1 and (is_repeated or _INIT.fullmatch(key[1].rpartition("/")[2])):
            self._all_are_pid_1 = True
        if not is_repeated:
            sizes.extend((reading, int(row["size"]) * MIB if row["size"] else math.nan))

    def add_to(self, draft: Draft) -> None:
        gpus = []
        # Under MIG a GPU's memory is that of its instances, which are what binds.
        parents = {(host, name.partition(".")[0]) for host, name in self._gpus if "." in name}
        for (host, name), readings in self._gpus.items():
            if (host, name) in parents and not readings.processes:
                continue
            times_s, used = np.frombuffer(readings.levels).reshape(-1, 2).T
            processes = {
                key: (np.array(pairs[::2], int), np.array(pairs[1::2]))
                for key, pairs in readings.processes.items()
                if key[0] != 1 or not self._all_are_pid_1
            }
            capacity = int(readings.total) or None
            gpu = Gpu(
                device=Device(name=name, capacity_bytes=capacity, model=readings.model),
                unix_s=filled_in(times_s),
                sizes={series_names.USED: used},
                host=host,
                processes=processes,
            )
            gpus.append(gpu)
        draft.figures["tables"] = self.count
        if self.count == 1:
            draft.note("It shows one moment, and a job's peak may be higher.")
        if self._all_are_pid_1:
            draft.note("Who holds the memory is unknown: as under gVisor, all are listed as pid 1.")
        if self._is_damaged or any(t.above or t.is_at_processes for t in self._tables.values()):
            draft.partial("a table is cut short or damaged")
        add_gpus(draft, gpus, is_local=True)


def _unix_s(date: re.Match[str]) -> float:
    month = _MONTHS.find(date[1]) // 3 + 1
    try:
        return unix_s(f"{date[4]}/{month:02}/{date[2]:0>2} {date[3]}") or math.nan
    except ValueError:
        return math.nan
