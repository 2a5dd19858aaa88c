"""Print what a census finds in each kind of training, as JSON. Sizes are to a quarter of a MiB.

Every weight is 1 MiB, and so is each layer's input and output.
"""

import functools
import gc
import json
import sys
import traceback
import uuid
import warnings

import torch
import torch._dynamo
from censuses import Censuses
from torch import distributed, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import checkpoint

import stormlog
from stormlog._analysis.advice import Advisor
from stormlog._census import naming

DEVICE, NAME = ("cuda", "cuda:0") if torch.cuda.is_available() else ("cpu", "host")
MIB, WIDTH = 2**20, 512
# Whatever of the job's own code has run.
calls = []
global_store = {}
outcomes, scenes = {}, {}


def scene(function):
    scenes[function.__name__] = function


def look(way="copy", **options):
    calls.clear()
    snapshot = Censuses(way=way).take(**options)
    in_mib = {
        device: {role: round(4 * size / MIB) / 4 for role, size in roles.items() if size > MIB / 8}
        for device, roles in snapshot.roles.items()
    }
    outcomes[current] = {
        "roles": in_mib.get(NAME, {}),
        "host": in_mib.get("host", {}),
        "techniques": snapshot.techniques,
        "is_cut": snapshot.is_cut,
        "calls": list(calls),
    }
    return snapshot


def ones(rows=WIDTH, **options):
    return torch.ones(rows, WIDTH, device=DEVICE, **options)


def blocks(count=4):
    """Each saves its input and that of its GELU."""
    linear = functools.partial(nn.Linear, WIDTH, WIDTH, bias=False, device=DEVICE)
    return nn.Sequential(*(nn.Sequential(linear(), nn.GELU()) for _ in range(count)))


def checkpointed(model, x=None, **options):
    x = ones(requires_grad=True) if x is None else x
    for block in model:
        x = checkpoint.checkpoint(block, x, **{"use_reentrant": False} | options)
    return x.sum()


def hooked(pack, unpack):
    model = blocks()
    with saved_tensors_hooks(pack, unpack):
        loss = model(ones()).sum()
    look("asked")
    return loss


def unpacked(tensor):
    calls.append("unpack")
    return tensor


@scene
def plain():
    model, data = blocks(), ones(dtype=torch.float16, rows=2 * WIDTH)
    loss = model(ones()).sum()
    look()
    return loss, data


@scene
def changed_in_place():
    x = ones(requires_grad=True).exp()
    loss = x.sum()
    x.detach().zero_()
    del x
    look()
    return loss


@scene
def after_backward():
    model = blocks()
    (loss := checkpointed(model)).backward()
    look()
    return loss


def with_checkpoints(**options):
    model = blocks()
    model.register_buffer("mask", ones())
    model[0].register_forward_hook(lambda *arguments: calls.append("forward"))
    loss = checkpointed(model, **options)
    look("asked")
    return loss


scenes["checkpoint"] = with_checkpoints
scenes["reentrant"] = lambda: with_checkpoints(use_reentrant=True)
if keeping := getattr(checkpoint, "create_selective_checkpoint_contexts", None):
    scenes["selective"] = lambda: with_checkpoints(
        context_fn=lambda: keeping([torch.ops.aten.mm.default])
    )


@scene
def nested_checkpoints():
    model = blocks()
    loss = checkpoint.checkpoint(
        lambda x: checkpointed(model) * x.sum(), ones(requires_grad=True), use_reentrant=False
    )
    look()
    return loss


def failing_backward(**options):
    """The whole model is recomputed, and the pass fails once it has been through half."""

    def fail(gradient):
        raise MemoryError

    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    def whole(x):
        return model(x)

    model = blocks()
    model[1].register_forward_hook(watch)
    try:
        checkpointed([whole], ones(1, requires_grad=True) + ones(), **options).backward()
    except MemoryError as error:
        look(unwound=[frame for frame, _ in traceback.walk_tb(error.__traceback__)])


scenes["failed_backward"] = failing_backward
scenes["failed_reentrant_backward"] = lambda: failing_backward(use_reentrant=True)


@scene
def leak_of_checkpoints():
    model, total = blocks(), 0
    for _ in range(5):
        total += checkpointed(model)
    holders = (naming.holder(node, NAME) for node in look().nodes[1:])
    (found,) = (h for h in holders if h.name == "total in leak_of_checkpoints()")
    outcomes[current]["holder"] = {
        "graphs": found.graphs,
        "saved": found.saved_bytes // MIB,
        "arrays": found.arrays,
    }


class Box:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor.detach()


scenes |= {
    "packed_as_it_is": lambda: hooked(lambda t: t.detach(), unpacked),
    "packed_in_a_tuple": lambda: hooked(lambda t: (t.shape, t.detach()), unpacked),
    "packed_in_a_dict": lambda: hooked(lambda t: {"data": [t.detach()]}, unpacked),
    "packed_in_an_object": lambda: hooked(Box, unpacked),
    "packed_in_a_closure": lambda: hooked(lambda t: lambda t=t.detach(): t, unpacked),  # noqa: B008
}


@scene
def key_into_a_global():
    def pack(tensor):
        global_store[key := uuid.uuid4()] = tensor.detach()
        return key

    hooked(pack, lambda key: unpacked(global_store.pop(key)))
    global_store.clear()


@scene
def key_into_a_list():
    store = []
    hooked(lambda t: store.append(Box(t)) or len(store) - 1, store.__getitem__)


@scene
def key_into_an_attribute():
    class Trainer:
        def __init__(self):
            self.tracker, self.batches = {}, [ones()]

        def pack(self, tensor):
            self.tracker[key := len(self.tracker)] = tensor.detach(), False
            return key

        def unpack(self, key):
            return self.fetch(key)

        def fetch(self, key):
            return unpacked(self.tracker[key][0])

    trainer = Trainer()
    hooked(trainer.pack, trainer.unpack)


@scene
def attributes_of_a_context():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(ones(), None)
            context.one, context.more = ones(), {"pair": (ones(), Box(ones()))}
            return x * 2

    loss = Doubled.apply(torch.ones(1, requires_grad=True))
    look()
    return loss


@scene
def offloaded():
    model = blocks()
    with save_on_cpu():
        loss = checkpointed(model)
    look()
    return loss


@scene
def offloaded_to_a_store():
    store = []
    hooked(lambda t: store.append(t.detach().cpu()) or len(store) - 1, lambda key: store[key])


@scene
def autocast():
    model = blocks()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(ones()).float().sum()
    look()
    return loss


@scene
def half_precision():
    model = blocks().bfloat16().requires_grad_(False)
    look()
    return model


@scene
def switched_off():
    model, context = blocks(), torch.autocast(DEVICE, enabled=False)
    model.gradient_checkpointing = False
    look()
    return context


@scene
def switched_on():
    model, context = blocks(), torch.autocast(DEVICE, torch.bfloat16)
    model.gradient_checkpointing = True
    look()
    return context


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, device=inner.device, dispatch_sizes_strides_policy="sizes"
        )
        wrapper.parts, wrapper.itself = [inner], wrapper
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))
        result = function(args[0].parts[0], *args[1:])
        return cls(result) if isinstance(result, torch.Tensor) else result

    def __tensor_flatten__(self):
        calls.append("flatten")


class Nosy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))
        return super().__torch_function__(function, types, args, kwargs)


class Logging(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        calls.append(str(function))


@scene
def subclasses():
    weights = [nn.Parameter(Wrapper(Wrapper(ones()))), nn.Parameter(ones().as_subclass(Nosy))]
    weights[1].grad = ones().as_subclass(Nosy)
    offsets = torch.tensor([0, 100, WIDTH], device=DEVICE)
    others = [
        torch.nested.nested_tensor_from_jagged(ones(), offsets),
        AsyncCollectiveTensor(ones()),
        torch.Tensor._make_subclass(Logging, ones()),
    ]
    look("asked")
    return others


@scene
def saved_jagged_tensors():
    offsets = torch.tensor([0, 100, WIDTH], device=DEVICE)
    x = torch.nested.nested_tensor_from_jagged(ones(requires_grad=True), offsets)
    loss = x.exp().sin().values().sum()
    del x
    look()
    return loss


def after_a_step(model, optimizer=None):
    """With the gradients of one step, and the graph of the next."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(ones()).sum().backward()
    optimizer.step()
    loss = model(ones()).sum()
    look()
    return loss


@scene
def fsdp2():
    model = blocks()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    after_a_step(model)


@scene
def tensor_parallel():
    model = blocks(2)
    for block, style in zip(model, (ColwiseParallel(), RowwiseParallel()), strict=True):
        parallelize_module(block[0], mesh, style)
    after_a_step(model)


def flat(strategy):
    wrapped = functools.partial(FullyShardedDataParallel, sharding_strategy=strategy)
    after_a_step(wrapped(nn.Sequential(*map(wrapped, blocks()))))


if DEVICE == "cuda":
    scenes["fsdp1"] = lambda: flat(ShardingStrategy.FULL_SHARD)
    scenes["fsdp1_without_shards"] = lambda: flat(ShardingStrategy.NO_SHARD)


@scene
def zero():
    model = blocks()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    after_a_step(model, optimizer)


warnings.simplefilter("ignore")
torch.set_num_threads(1)
distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
mesh = init_device_mesh(DEVICE, (4,))
gc.freeze()
# The first has the first call of `checkpoint`, which is over before any census could see it.
for current in ("first_call", "earlier_call"):
    with stormlog.record(current, disable=["escalation"]):
        if current == "first_call":
            checkpointed(blocks(1))
    settings = Advisor.of(stormlog.load(current)).settings
    outcomes[current] = {"techniques": sorted(settings), "calls": [], "is_cut": False}
for current in sys.argv[1:] or scenes:
    scenes[current]()
    gc.collect()
print(json.dumps(outcomes))
