"""The peaks of devices and phases, and what filled them."""
