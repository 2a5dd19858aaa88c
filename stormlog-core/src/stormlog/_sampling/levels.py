"""Pick out of a process's readings how much it uses of each device."""

from stormlog._model import series_names
from stormlog._model.interfaces import Readings
from stormlog._model.records import HOST


def levels_in(readings: Readings, on_host: str = series_names.RSS) -> dict[str, float]:
    """For the host it is the series `on_host`, or the resident size if that was not read."""
    own = {(s.device, s.name): v for s, v in readings.items() if s.pid is None and v is not None}
    levels = {device: v for (device, name), v in own.items() if name == series_names.ALLOCATED}
    levels.pop(HOST, None)
    if (level := own.get((HOST, on_host), own.get((HOST, series_names.RSS)))) is not None:
        levels[HOST] = level
    return levels
