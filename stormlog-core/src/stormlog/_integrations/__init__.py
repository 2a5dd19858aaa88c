"""Stormlog inside other tools: pytest, notebooks and training libraries."""
