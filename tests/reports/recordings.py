"""Recordings with everything that a view can show."""

from analysis.ledger.scenes import GIB, MIB, Framework, after, record
from analysis.ranks.cluster import Host

from stormlog._model.events import Failure, PhasePeak, PhaseRuns, Raised
from stormlog._model.observations import Census, DeviceContents, Forecast, Holder
from stormlog.plugin import Compilation, Location, Series
from stormlog.testing import RecordingBuilder

JOB = Series("job_bytes", scope="device")
SOURCE = "running_loss += criterion(logits, labels)"
MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB of"
    " which 210.00 MiB is free. Of the allocated memory 13.70 GiB is allocated by PyTorch, and"
    " 500.00 MiB is reserved by PyTorch but unallocated."
)
HOSTILE = '</script><img src=x onerror="alert(1)"><a href="x">$a$ &lt; %{y} {{7*7}}\x1b\udc80'
HOSTILE_SHOWN = HOSTILE.replace("\x1b\udc80", r"\x1b\udc80")


def phase(*path, end_s, duration_s=0.0, count=1, device="cuda:0", peak_bytes=GIB):
    peak = PhasePeak(device=device, peak_bytes=peak_bytes, exact=False)
    return PhaseRuns(time_s=end_s, path=path, count=count, duration_s=duration_s, peaks=(peak,))


def gpu_oom(folder, text=None):
    """A leak of 150 MiB a second that ends in an error. `text` stands for all of the user's."""
    location = Location(
        file=f"/w/{text or 'train.py'}", line=91, function=text, source=text or SOURCE
    )
    holder = Holder(name=text or "history", type=text or "list", bytes=8 * GIB)
    contents = DeviceContents(
        device="cuda:0", used_bytes=12 * GIB, roles={"parameters": 4 * GIB}, holders=(holder,)
    )
    error = Raised(type="OutOfMemoryError", message=f"{MESSAGE} {text or ''}", location=location)
    events = [
        Compilation(time_s=3, subject=text or "step", duration_s=2.5),
        Forecast(
            time_s=15,
            device="cuda:0",
            limit=text or "cuda:0",
            free_bytes=9 * GIB,
            bytes_per_s=150 * MIB,
            full_in_s=61,
        ),
        phase(text or "train", "forward", end_s=20, duration_s=5),
        phase(text or "train", end_s=40, duration_s=30),
        phase("validate", end_s=45, count=0),
        Census(time_s=55, devices=(contents,)),
        Failure(time_s=59.9, chain=(error,)),
    ]
    framework = Framework(
        live=lambda time_s: 5 * GIB + int(time_s * 150 * MIB), reserved=14 * GIB, split=100 * MIB
    )
    return record(folder, framework, others=after(20, 900 * MIB), events=events).finish(exit_code=1)


def cluster(folder, ranks, *, odd, seconds=60):
    """Rank `odd` holds 3 GiB from halfway, and rank 0 stops there. The others hold 1 GiB."""
    host = Host(folder)
    for rank in range(ranks):
        level = after(seconds / 2, 3 * GIB, GIB) if rank == odd else GIB
        host.rank(rank, ranks, level=level, until_s=seconds if rank else seconds / 2).close()
    host.end(time_s=seconds)
    return folder


def on_host(folder, levels, *events):
    builder = RecordingBuilder(folder).samples(JOB, levels)
    for event in events:
        builder.event(event)
    return builder.finish()
