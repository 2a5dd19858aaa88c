"""Train a small GPT-2 on synthetic text, with Hugging Face's Trainer."""

import argparse
import math

import torch
from torch.utils.data import StackDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 6144, 128


def synthetic(count):
    tokens = torch.randint(VOCABULARY, (count, LENGTH))
    return StackDataset(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)


def compute_metrics(prediction):
    guesses, labels = prediction
    return {"accuracy": float((guesses[:, :-1] == labels[:, 1:]).mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", default="runs/trainer")
    args = parser.parse_args()

    set_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(
            output_dir=args.out,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            num_train_epochs=args.epochs,
            learning_rate=1e-3,
            warmup_steps=2,
            logging_steps=2,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            report_to="none",
        ),
        train_dataset=synthetic(4 * args.batch_size),
        eval_dataset=synthetic(2 * args.batch_size),
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    trainer.train()
    metrics = trainer.evaluate()
    print(f"perplexity {math.exp(metrics['eval_loss']):.1f}")
    trainer.save_metrics("eval", metrics)
    trainer.save_model()


if __name__ == "__main__":
    main()
