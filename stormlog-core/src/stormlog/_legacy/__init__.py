"""Stormlog 0.4's classes, commands and files, as facades. The engine never imports this."""
