"""Valid inputs of each kind, for the fuzzer to start from."""

import bz2
import gzip
import json
import lzma
import pickle
import tempfile
from pathlib import Path

from analysis.ledger import scenes
from profilers.files import made

import stormlog
from stormlog._readers.bundles.write import write_bundle
from stormlog.telemetry import telemetry_event_to_dict
from support import MIB, ROOT

FORMAT_1 = ROOT / "tests/hardening/format_1"
# In a folder's bytes, this is followed by a file's name, a newline and its content.
NEXT_FILE = b"\n@@ "

MESSAGES = [
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
    " capacity of 40.00 GiB of which 1.00 GiB is free. Process 7 has 2.00 GiB memory in use."
    " Including non-PyTorch memory, this process has 37.00 GiB memory in use. Of the allocated"
    " memory 30.00 GiB is allocated by PyTorch, and 6.00 GiB is reserved by PyTorch but"
    " unallocated. Try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 1; 8.00 GiB total capacity;"
    " 7.00 GiB already allocated; 2.00 MiB free; 7.50 GiB allowed; 7.20 GiB reserved in total)",
    "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed:"
    " 9.07 GB). Tried to allocate 256 bytes on private pool.",
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB (rounded to 1073741824)\n"
    "Total bytes in pool: 9000000000\nLimit: 9000000000\nInUse: 8500000000\n"
    "ResourceExhaustedError: OOM when allocating tensor with shape[64,512,512] and type float on"
    " /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc",
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4,096 bytes.\n"
    'preallocated temp allocation: 4.0KiB\nsource_file="/job/model.py" source_line=9',
    "Ran out of memory in memory space hbm. Used 20.00G of 16.00G hbm.",
    "MemoryError: Unable to allocate 8.00 GiB for an array with shape (1024, 1048576) and data"
    " type float64",
    "memory: usage 900kB, limit 900kB, failcnt 4\nMemory cgroup out of memory: Killed process 41"
    " (python) total-vm:5000kB, anon-rss:800kB\nslurmstepd: exceeded memory limit (901 > 900)",
    "DataLoader worker (pid 5) is killed by signal: Bus error. They may be out of shared memory.",
]
TRACEBACK = (
    'Traceback (most recent call last):\n  File "/job/train.py", line 9, in step\n    model(x)\n'
    "Cell In[3], line 2\n----> 2 train()\n/job/a.py:4 in f\n"
)
PREFIXES = ("", "[rank1]: ", "\x1b[31m2025-01-01 10:00:00,123 ERROR\x1b[0m (Worker pid=4) ", "3: ")
SMI_HEADER = "timestamp, index, name, memory.total [MiB], memory.used [MiB], utilization.gpu [%]\n"
SMI_ROWS = "".join(
    f"2025/01/01 10:{minute:02}:00.00{gpu}, {gpu}, NVIDIA L4, 8000 MiB, {100 + 300 * minute} MiB,"
    " 5 %\n"
    for minute in range(12)
    for gpu in range(2)
)
SMI_TABLE = """\
Sun Nov  1 01:0{0}:00 2026
| NVIDIA-SMI 550.54 |
|   0  NVIDIA A100  On  |  00000000:07:00.0 Off |  On |
| N/A  30C  P0  60W / 400W |  {0}900MiB / 40960MiB |  N/A  Default |
|  0   2   0   0  |  {0}800MiB / 20096MiB  | 42  0 |
| Processes:   |
|    0   2    0    41    C   python    {0}700MiB |
|    0  N/A  N/A   42    G   Xorg    N/A |
+------+
"""


def packed(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    named = (f"{p.relative_to(folder).as_posix()}\n".encode() + p.read_bytes() for p in files)
    return b"".join(NEXT_FILE + file for file in named)


def messages():
    return [text.encode() for text in MESSAGES]


def sizes():
    return [b"24GiB", b"1.5 GB", b".5m", b"500 bytes"]


def logs():
    texts = [
        "".join(PREFIXES[n % 4] + line for line in f"{TRACEBACK}{text}\n".splitlines(True))
        for n, text in enumerate(MESSAGES)
    ]
    plain = [*texts, json.dumps({"level": "error", "log": texts[0]}) + "\nstep 1\n"]
    compressed = (gzip.compress(messages()[0], mtime=0), bz2.compress(messages()[1]))
    encoded = [text.encode() for text in plain]
    return [*encoded, *compressed, lzma.compress(encoded[2]), plain[3].encode("utf-16")]


def nvidia_smi():
    epochs = "".join(f"{1_700_000_000 + 9 * n};{900 - 9 * n},5;1000\n" for n in range(20))
    bare = "".join(f"2025/01/01 10:00:0{n // 3}.00{n % 3}, {900 + n}\n" for n in range(20))
    texts = (SMI_HEADER + SMI_ROWS, SMI_ROWS, f"time;memory.free;memory.total\n{epochs}", bare)
    drawn = "".join(SMI_TABLE.format(minute) for minute in (1, 2, 0, 3))
    watched = "\x1b[1;24r\x1b[H\x1b[2JEvery 2.0s\r\n" + SMI_TABLE.format(1).replace("\n", "\r\n")
    watched += "\x1b[2;16H2\x1b[5;9H7\x1b[2b\x1b[K\x1b[7;9r\x1b[S\x1b[8d\x1b[3X\x1b[P\x1bM"
    return [text.encode() for text in (*texts, drawn, watched)]


def snapshot():
    frames = [{"filename": "/job/train.py", "line": 7, "name": "step"}]
    blocks = [
        {"address": 0, "size": MIB, "state": "active_allocated", "frames": frames},
        {"size": MIB, "state": "active_allocated", "history": [{"frames": frames}]},
        {"address": 2 * MIB, "size": MIB, "state": "inactive"},
    ]
    segment = {"device": 0, "address": 0, "total_size": 3 * MIB, "segment_pool_id": (0, 0)}
    actions = ("segment_alloc", "alloc", "free_requested", "alloc", "segment_free", "oom")
    trace = [
        {"action": action, "addr": 0, "size": MIB, "time_us": n, "device_free": 9, "frames": frames}
        for n, action in enumerate(actions)
    ]
    return {
        "segments": [segment | {"blocks": blocks}],
        "device_traces": [trace],
        "allocator_settings": {"expandable_segments": True},
    }


def pickles():
    return [pickle.dumps(snapshot(), protocol) for protocol in (0, 2, 4)]


def snapshots():
    return [*pickles()[1:], json.dumps(snapshot()).encode()]


def field(number, content):
    """One field of a protocol buffer, with a length."""
    length, size = b"", len(content)
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number * 8 + 2]) + length + bytes([size]) + content


def profiles():
    words = b" allocations count space bytes kind buffer device cpu:0 f /job/a.py".split(b" ")
    labels = field(3, bytes([8, 5, 16, 6])) + field(3, bytes([8, 7, 16, 8]))
    parts = (
        field(1, bytes([8, 1, 16, 2])) + field(1, bytes([8, 3, 16, 4])),
        field(2, field(1, b"\1\1") + field(2, b"\2\x80\x40") + labels),
        field(4, b"\x08\1" + field(4, bytes([8, 1, 16, 7]))),
        field(5, bytes([8, 1, 16, 9, 32, 10])),
        *(field(6, word) for word in words),
    )
    return [b"".join(parts)]


def _events():
    samples = [made.event(tick, (100 + 30 * tick) * MIB) for tick in range(3)]
    ending = [made.phase(2.5, "exit", "load"), made.event(3, kind="stop")]
    return list(map(telemetry_event_to_dict, [made.phase(0, "enter", "load"), *samples, *ending]))


def files_of_0_4():
    events, monitored = _events(), made.monitored([100.0 * n for n in range(1, 13)], alerts=[])
    moments = [{"timestamp": n, "allocated_memory": n * MIB, "device_id": 0} for n in (1, 2, 3)]
    documents = (
        events,
        monitored,
        monitored | {"events": events[:2], "history_dropped_samples": 1},
        {"timestamps": [1, 2], "allocated": [3, 4], "reserved": [5, 6]},
        {"snapshots": moments, "results": [{"memory_peak": moments[0]}]},
        [{"timestamp": 1, "type": "error", "memory_mb": 5, "message": MESSAGES[1]}],
    )
    rows = [events[0].keys(), *(event.values() for event in events)]
    texts = (
        *map(json.dumps, documents),
        "".join(json.dumps(event) + "\n" for event in events),
        "".join(",".join(f'"{"" if v is None else v}"' for v in row) + "\n" for row in rows),
        "timestamp;allocated_memory;device_id\n1,5;1.000;0\n2,5;2.000;0\n",
    )
    return [text.encode() for text in texts]


def folders_of_0_4():
    session = {"session_id": "one", "status": "completed", "started_at_ns": 1, "rank": 0}
    timeline = {"timestamps": [1, 2], "allocated": [3, 4]}
    summary = {"backend": "cuda", "total_bytes": 9, "peak_bytes": 5, "risk_flags": {"oom": True}}
    folders = (
        {
            "manifest.json": {
                "format": "stormlog.append_only_telemetry_sink",
                "sessions": [session],
            },
            "segment-000001.jsonl": _events()[1],
        },
        {
            "manifest.json": {"files": ["events.json"], "session": session},
            "metadata.json": {"exception_type": "RuntimeError", "exception_message": MESSAGES[1]},
            "events.json": _events()[:2],
        },
        {
            "manifest.json": {"risk_detected": True, "session": session},
            "diagnostic_summary.json": summary,
            "telemetry_timeline.json": timeline,
        },
    )
    return [
        b"".join(NEXT_FILE + f"{name}\n{json.dumps(data)}\n".encode() for name, data in f.items())
        for f in folders
    ]


def recordings():
    gib = scenes.GIB
    leaking = scenes.Framework(live=lambda s: s // 4 * gib, reserved=15 * gib, split=gib, retries=1)
    with tempfile.TemporaryDirectory() as folder:
        scenes.record(folder, leaking).finish()
        return [packed(FORMAT_1 / "leak"), packed(FORMAT_1 / "ranks"), packed(Path(folder))]


def bundles():
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "whole"), Path(folder, "machine")
        for path, recording in zip(paths, (stormlog.load(FORMAT_1 / "ranks"), None), strict=True):
            write_bundle(path, {"versions": {"python": "3.11"}}, recording)
        return [path.read_bytes() for path in paths]
