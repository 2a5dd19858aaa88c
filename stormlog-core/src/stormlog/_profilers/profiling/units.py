"""Sizes as 0.4 spells them, where a KB is 1,024 bytes."""

_UNITS = ("B", "KB", "MB", "GB", "TB")


def format_bytes(bytes_value: float, precision: int = 2) -> str:
    """A size with its unit: "1.50 KB"."""
    if not bytes_value:
        return "0 B"
    for unit in (*_UNITS, "PB"):
        if abs(bytes_value) < 1024 or unit == "PB":
            break
        bytes_value /= 1024
    return f"{bytes_value:.{precision}f} {unit}"


def convert_bytes(value: float, from_unit: str, to_unit: str) -> float:
    """Convert between B, KB, MB, GB and TB."""
    for unit in (from_unit, to_unit):
        if unit not in _UNITS:
            raise ValueError(f"Invalid unit {unit!r}. Use one of {', '.join(_UNITS)}.")
    return value * 1024.0 ** (_UNITS.index(from_unit) - _UNITS.index(to_unit))
