"""Train a small Transformer to fill in masked tokens, with Lightning."""

import argparse

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

VOCABULARY, LENGTH, WIDTH = 8192, 128, 32


class MaskedModel(L.LightningModule):
    def __init__(self, depth=2, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.accuracy = MeanMetric()

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)))

    def training_step(self, batch, batch_idx):
        (tokens,) = batch
        hidden = torch.rand(tokens.shape, device=self.device) < 0.15
        logits = self(tokens.masked_fill(hidden, 0))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.masked_fill(~hidden, -100).flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        (tokens,) = batch
        logits = self(tokens)
        self.accuracy((logits.argmax(-1) == tokens).float().mean())
        self.log("val_loss", F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), prog_bar=True)
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def loader(count, batch_size, shuffle=False):
    tokens = torch.randint(1, VOCABULARY, (count, LENGTH))
    return DataLoader(TensorDataset(tokens), batch_size, shuffle=shuffle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", default="runs/lightning")
    args = parser.parse_args()

    L.seed_everything(0)
    size = args.batch_size
    trainer = L.Trainer(
        accelerator="auto",
        devices=1,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        default_root_dir=args.out,
    )
    trainer.fit(MaskedModel(), loader(4 * size, size, shuffle=True), loader(2 * size, size))
    print(f"validation loss {trainer.callback_metrics['val_loss']:.3f}")


if __name__ == "__main__":
    main()
