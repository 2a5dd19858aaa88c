"""Jobs for test_estimates.py. Prints each one's estimate or error, and the real peaks of some."""

import copy
import gc
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import stormlog.torch

WIDTH, DEPTH, BATCH = 256, 4, 1024
GPT2 = transformers.GPT2Config(vocab_size=2000, n_embd=128, n_layer=1, n_head=4, n_positions=64)


def real_peak(job):
    """The most that PyTorch's CPU allocator held, by its profiler."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def stack():
    blocks = ((nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(DEPTH))
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def train(model, inputs, forward=lambda model, inputs: model(inputs), steps=2, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        forward(model, inputs).float().square().mean().backward()
        optimizer.step()


def mlp(batch=BATCH, device="cpu", **options):
    train(stack().to(device), torch.randn(batch, WIDTH, device=device), **options)


def checkpointed(model, inputs, reentrant=False):
    inputs = model[0](inputs)
    for block in model[1:]:
        inputs = checkpoint(block, inputs, use_reentrant=reentrant)
    return inputs


def halved(model, inputs, device="cpu"):
    with torch.autocast(device, torch.bfloat16):
        return model(inputs)


def convolutions():
    layers = nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2)
    return nn.Sequential(*layers), torch.randn(32, 3, 64, 64)


@torch.inference_mode()
def inference():
    model, images = convolutions()
    model.eval()(images)


@torch.no_grad()
def encoding():
    nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()(torch.randn(4, 256, 32))


def language_model(model):
    tokens = torch.randint(2000, (4, 64))
    train(model.train(), tokens, lambda model, tokens: model(tokens, labels=tokens).loss)


def loaded():
    model = stack()
    model.load_state_dict(torch.load("weights.pt"))
    train(model, torch.randn(BATCH, WIDTH))


MEASURED = {
    "mlp": mlp,
    "small batch": partial(mlp, 1),
    "foreach": partial(mlp, 1, foreach=True),
    "fused": partial(mlp, 1, fused=True),
    "autocast": partial(mlp, forward=halved),
    "checkpoint": partial(mlp, forward=checkpointed),
    "reentrant checkpoint": partial(mlp, forward=partial(checkpointed, reentrant=True)),
    "convolutions": lambda: train(*convolutions()),
    "inference": inference,
    "encoding": encoding,
    "lstm": lambda: train(nn.LSTM(64, 64), torch.randn(32, 32, 64), lambda m, x: m(x)[0]),
    "torch.load": loaded,
    "from_config": lambda: language_model(transformers.AutoModelForCausalLM.from_config(GPT2)),
    "from_pretrained": lambda: language_model(transformers.GPT2LMHeadModel.from_pretrained("gpt2")),
}


def usual_gpu_loop():
    rows = TensorDataset(torch.randn(4, 2**20), torch.randint(10, (4,)))
    model = nn.Linear(8, 10).cuda()
    average = copy.deepcopy(model)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
    total = 0
    for row, label in DataLoader(rows, 2, shuffle=True, num_workers=2, pin_memory=True):
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(row[:, :8].cuda()), label.to(0))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        total += loss.item()
        print(f"{loss:.3f} {total / 2:.3f}")
    torch.save(average.state_dict(), "weights.pt")


def attention(device):
    layer = nn.TransformerEncoderLayer(32, 4, 32, dropout=0.1, batch_first=True)
    train(layer.to(device), torch.randn(1, 2048, 32).to(device), steps=1)


def two_gpus():
    return torch.empty(2**20, device="cuda:0"), torch.empty(2**21, device="cuda:1")


def schedule():
    rates = [rate.item() for rate in torch.linspace(0, 1, 5)]
    return torch.empty(2**20 * sum(rate > 0.4 for rate in rates), dtype=torch.uint8)


def generation():
    model = transformers.GPT2LMHeadModel(GPT2).eval()
    options = {"max_new_tokens": 3, "eos_token_id": 1, "pad_token_id": 0}
    assert model.generate(torch.tensor([[5, 6]]), **options).shape == (1, 5)


def branch():
    if stack()(torch.randn(2, WIDTH)).sum() > 0:
        print("positive")


def comparison():
    loss = torch.randn(2).sum().item()
    return loss < 0.1


def selection():
    scores = torch.randn(9)
    return scores[scores > 0]


def length():
    return torch.zeros(torch.randint(9, ()).item())


def mismatch():
    return stack()(torch.randn(3, 3))


ESTIMATED = {
    **MEASURED,
    "one step": partial(mlp, steps=1),
    "huge": lambda: train(nn.Linear(2**18, 2**18), torch.randn(1, 2**18)),
    "cuda": partial(mlp, device="cuda"),
    "cuda small batch": partial(mlp, 1, "cuda"),
    "cuda autocast": partial(mlp, device="cuda", forward=partial(halved, device="cuda")),
    "cuda checkpoint": partial(mlp, device="cuda", forward=checkpointed),
    "cuda attention": partial(attention, "cuda"),
    "cpu attention": partial(attention, "cpu"),
    "compiled": lambda: train(torch.compile(stack()), torch.randn(BATCH, WIDTH)),
    "numpy": lambda: torch.randn(3).numpy(),
    "pointer": lambda: torch.randn(3).data_ptr(),
    "lazy": lambda: nn.LazyLinear(1024, bias=False).cuda()(torch.ones(256, device="cuda")),
    "exit": lambda: sys.exit(3),
    "empty": lambda: None,
    "model": nn.Linear(1, 1),
    **{job.__name__: job for job in (usual_gpu_loop, two_gpus, schedule, generation)},
    **{job.__name__: job for job in (branch, comparison, selection, length, mismatch)},
}


def outcome(job):
    try:
        estimate = stormlog.torch.estimate(job)
    except stormlog.StormlogError as error:
        return {"error": str(error)}
    return {**estimate.to_dict(), "text": str(estimate)}


def with_real_objects():
    """Estimate jobs that use a real model and optimizer, and say which of them changed."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(8, WIDTH)

    order = torch.tensor([2, 0, 1])

    def step():
        assert order.tolist() == list(order.numpy()) == [2, 0, 1]
        copy.deepcopy(model)
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients

    step()
    before = copy.deepcopy(state())
    stepped = outcome(step)
    moved = outcome(lambda: train(model.cuda().half(), inputs.cuda().half()))
    try:
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
    except (AssertionError, TypeError) as error:
        return {"change": str(error)}
    step()
    return {"change": None, "stepped": stepped, "moved": moved}


def with_real_surroundings():
    """Estimate a job that meddles with everything around it. Gives that, before and after."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    scheduler, generator = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.Generator()
    loader = DataLoader(torch.randn(4, 8), 2, shuffle=True, generator=generator)
    (weight, bias), total = model.parameters(), torch.zeros(2)

    def step():
        scaler.scale(model(next(iter(loader))).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def meddle():
        torch.manual_seed(random.randrange(9))
        model.eval().append(nn.Linear(8, 8))
        bias.requires_grad_(False)
        step()
        total[:1] += weight.sum()
        weight.data = weight.data - 1
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_device("cuda")
        weight.data = weight.data.half()

    def state():
        return {
            "model": [len(model), model[1].training, bias.requires_grad, weight.tolist()],
            "total": [total.tolist(), total.requires_grad],
            "schedule": [scheduler.last_epoch, optimizer.param_groups[0]["lr"], scaler.get_scale()],
            "random": [
                hash(random.getstate()),
                torch.initial_seed(),
                generator.get_state().tolist(),
            ],
            "settings": [torch.is_grad_enabled(), repr(torch.zeros(1)), str(torch.zeros(1).dtype)],
        }

    step()
    result = {"before": state(), **outcome(meddle), "after": state()}
    step()
    return result


def beside_other_threads():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def train_and_save():
        model.eval()(torch.ones(4)).sum().backward()
        optimizer.step()
        torch.save(model.state_dict(), "real.pt")

    def job():
        fake = nn.Linear(16, 16, bias=False)
        pool.submit(train_and_save).result()
        pool.submit(torch.save, {"model": fake}, "fake.pt").result()

    with ThreadPoolExecutor(1) as pool:
        peak = stormlog.torch.estimate(job).peak_bytes
    saved = [name for name in ("real.pt", "fake.pt") if Path(name).exists()]
    return [peak, len(optimizer.state), model.training, model.weight.grad is not None, saved]


def with_older_files():
    folder, kept = Path("older"), []
    folder.mkdir()
    for name in "abcd":
        (folder / name).write_text("real")

    def job():
        with open(folder / "a", "wb") as file:
            torch.save(nn.Linear(4, 4).state_dict(), file)
        (folder / "draft").write_text("fake")
        (folder / "draft").replace(folder / "b")
        os.remove(folder / "c")
        (folder / "d").rename(folder / "moved")
        kept.extend([open, torch.save])

    stormlog.torch.estimate(job)
    found = {path.name: path.read_text() for path in folder.iterdir()}
    # As a module does that the job imported.
    with kept[0](folder / "a", "wb") as file:
        kept[1](7, file)
    return [found, torch.load(folder / "a")]


torch.set_num_threads(1)
transformers.GPT2LMHeadModel(GPT2).save_pretrained("gpt2")
torch.save(stack().state_dict(), "weights.pt")
weights = Path("weights.pt").read_bytes()
outcomes = {name: outcome(job) for name, job in ESTIMATED.items()}
# These run last, and so show that PyTorch works as before.
outcomes["real objects"] = with_real_objects()
outcomes["surroundings"] = with_real_surroundings()
outcomes["other threads"] = beside_other_threads()
outcomes["older files"] = with_older_files()
outcomes["real peaks"] = {name: real_peak(job) for name, job in MEASURED.items()}
outcomes["checkpoint kept"] = Path("weights.pt").read_bytes() == weights
print(json.dumps(outcomes))
