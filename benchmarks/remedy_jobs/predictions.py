"""Evaluate with Hugging Face's Trainer and a metric."""

import tempfile

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

config = BertConfig(vocab_size=12_000, hidden_size=96, num_hidden_layers=1, intermediate_size=128)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(12_000, (240, 32))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, report_to=[], use_cpu=True, disable_tqdm=True)
    trainer = Trainer(
        BertForMaskedLM(config),
        arguments,
        compute_metrics=lambda result: {"rows": len(result.predictions)},
    )
    trainer.evaluate(rows)
