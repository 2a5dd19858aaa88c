"""Stormlog's PyTorch plugin."""
