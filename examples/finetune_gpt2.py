"""Fine-tune distilgpt2 on made-up weather reports. `--leak` keeps every step's outputs."""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--leak", action="store_true")
args = parser.parse_args()

TOKENS = 48


def forecast():
    place = random.choice(["the harbour", "the north ridge", "the lower valley", "the islands"])
    sky = random.choice(["fog", "light rain", "hail", "clear skies", "thunder"])
    wind = random.choice(["north", "east", "south", "west"])
    return f"Expect {sky} over {place}, with a {wind} wind of {random.randint(5, 40)} knots."


def batches(tokenizer):
    for _ in range(args.steps):
        texts = [" ".join(forecast() for _ in range(4)) for _ in range(args.batch)]
        yield tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt")


def train():
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    history = []

    for step, batch in enumerate(batches(tokenizer), 1):
        outputs = model(**batch, labels=batch["input_ids"])
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if args.leak:
            # Meant for a plot of the loss, but the outputs hold the logits too.
            history.append(outputs)
        print(f"step {step} loss {outputs.loss.item():.6f}")


train()
