"""PyTorch's cases for estimates.py: two training steps each."""

import gc
from functools import cache, partial

import torch
from estimates import peak_of
from torch import nn

import stormlog.torch

SHARES_A_PROCESS = True

CASES = {"mlp": (256, 1024, 4096), "convnet": (8, 16, 32), "distilgpt2": (1, 4, 8)}


def train(model, optimizer, loss_of):
    optimizer = optimizer(model.parameters(), lr=1e-4)
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def classify(model, optimizer, inputs):
    labels = torch.randint(10, (len(inputs),), device=inputs.device)
    loss = nn.CrossEntropyLoss()
    train(model.to(inputs.device), optimizer, lambda model: loss(model(inputs), labels))


def mlp(batch_size, device="cpu"):
    layers = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    model = nn.Sequential(*layers, nn.Linear(1024, 10))
    classify(model, torch.optim.Adam, torch.randn(batch_size, 1024, device=device))


def convnet(batch_size, device="cpu"):
    def stage(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()

    model = nn.Sequential(
        *(*stage(3, 32), *stage(32, 64), nn.MaxPool2d(2)),
        *(*stage(64, 128), *stage(128, 128), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    images = torch.randn(batch_size, 3, 64, 64, device=device)
    classify(model, partial(torch.optim.SGD, momentum=0.9), images)


def predict_tokens(model, shape):
    tokens = torch.randint(model.config.vocab_size, shape, device=model.device)
    train(model.train(), torch.optim.AdamW, lambda model: model(tokens, labels=tokens).loss)


def distilgpt2(batch_size, device="cpu"):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    predict_tokens(model.to(device), (batch_size, 128))


def small_gpt2(batch_size, device="cpu"):
    """The same shape with random weights, for a machine with no network."""
    from transformers import GPT2Config, GPT2LMHeadModel

    predict_tokens(GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device), (batch_size, 128))


def estimate(case, batch_size, device="cpu"):
    return stormlog.torch.estimate(partial(globals()[case], batch_size, device)).peak_bytes


@cache
def warm_up(job):
    """The first run loads code and starts threads, which are no part of the estimate."""
    job(1)


def measure(case, batch_size, device="cpu"):
    job = globals()[case]
    if device == "cuda":
        job(batch_size, device)
        return torch.cuda.max_memory_allocated()
    warm_up(job)
    gc.collect()
    return peak_of(partial(job, batch_size))


def large():
    """Llama 2 7B's shape in bfloat16 on a GPU, with AdamW and 2,048 tokens."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    def job():
        model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
        assert model.num_parameters() > 6.7e9
        predict_tokens(model.cuda(), (1, 2048))

    return stormlog.torch.estimate(job).peak_bytes
