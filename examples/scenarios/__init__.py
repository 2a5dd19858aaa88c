"""Each of these takes one framework through the commands of Stormlog 0.4."""
