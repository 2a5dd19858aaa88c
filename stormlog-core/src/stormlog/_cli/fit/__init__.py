"""`stormlog fit`: the largest value that fits, by estimates of a function or runs of a command."""

from stormlog._cli.fit.options import fit

__all__ = ["fit"]
