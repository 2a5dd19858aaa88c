"""Stormlog in IPython and Jupyter. Nothing here imports either."""
