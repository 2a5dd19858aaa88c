"""Recordings with everything that a view can show."""

import attrs
from analysis.ledger.scenes import GIB, MIB, Framework, after, record
from analysis.ranks.cluster import Host

from stormlog._model.events import Failure, PhasePeak, PhaseRuns, Raised
from stormlog._model.observations import Census, DeviceContents, Forecast, Holder
from stormlog._model.peak import PartSeen, PeakPart, PeakTraced
from stormlog._model.records import Library
from stormlog.plugin import Compilation, Device, DeviceSeen, Location, Series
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
    holder = Holder(name=text or "history", type=text or "list", bytes=8 * GIB, array_bytes=4 * GIB)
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


def at(line, source, file="/w/train.py", function="main"):
    return Location(file=file, line=line, function=function, source=source)


def traced(builder, device, parts, *, time_s=0.1, request=None, running=None, step=None):
    """Adds a trace of `parts`, and the samples of a peak of their sum."""
    total, first = sum(part.bytes for part in parts), 1 if device == "host" else 1001
    ids = {part: n for n, part in enumerate(filter(None, (*parts, request, running)), first)}
    for part, number in ids.items():
        builder.event(PartSeen(id=number, part=attrs.evolve(part, bytes=0)))
    builder.samples(
        Series("rss_bytes" if device == "host" else "allocated_bytes", device), [1, total]
    )
    return builder.event(
        PeakTraced(
            time_s=time_s,
            device=device,
            bytes=total,
            sizes=tuple((ids[part], part.bytes) for part in parts),
            step=step,
            running=ids.get(running),
            request=request and (ids[request], request.bytes),
        )
    )


def training_parts(text=None):
    """14 GiB. `text` stands for all of the user's."""
    backward, forward = at(305, "loss.backward()"), at(304, text or "loss = model(batch)")
    head = at(186, "logits = self.head(x)", "/w/model.py", "forward")
    block = at(181, "x = block(x)", "/w/model.py", "forward")
    linear = at(134, None, "/env/site-packages/torch/nn/modules/linear.py", "forward")
    torch = Library(name="torch", version="2.13.0")

    def part(gib, role, *stack, **fields):
        location = [each for each in stack if each.source][-1]
        return PeakPart(bytes=int(gib * GIB), role=role, location=location, stack=stack, **fields)

    logits = {"dtype": "float32", "shape": (8, 1024, 131072)}
    return [
        part(4, "temporaries", backward, operation="cross_entropy", **logits),
        part(3.5, "activations", forward, head, linear, module=text or "head", library=torch),
        part(2, "activations", forward, block, linear, module="blocks[*].mlp", operation="linear"),
        part(1, "activations", forward, block, module="blocks[*].attn", operation="softmax"),
        part(1.5, "parameters", at(20, "self.head = Linear(8, 9)"), holder=text or "model"),
        part(1, "parameters", at(21, "self.blocks = Blocks(4)"), holder=text or "model"),
        PeakPart(bytes=GIB),
    ]


def peak_oom(folder, text=None):
    """The first backward pass asks for more than there is."""
    builder, parts = RecordingBuilder(folder), training_parts(text)
    builder.event(DeviceSeen(device=Device(name="cuda:0", capacity_bytes=16 * GIB)))
    backward = parts[0].location
    request = PeakPart(bytes=2 * GIB, location=backward, operation="log_softmax", dtype="float32")
    running = PeakPart(location=backward, activity="the backward pass")
    traced(builder, "cuda:0", parts, request=request, running=running, step=1)
    error = Raised(type="OutOfMemoryError", message=MESSAGE, location=backward)
    return builder.event(Failure(time_s=0.2, chain=(error,))).finish(exit_code=1)
