"""Stormlog's JAX plugin."""
