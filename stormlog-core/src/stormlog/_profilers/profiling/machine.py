"""The part of `get_system_info` that no framework knows."""

import os
import platform
from typing import Any

import psutil


def machine_info() -> dict[str, Any]:
    memory = psutil.virtual_memory()
    return {
        "platform": platform.platform(),
        "python_version": platform.python_version(),
        "cpu_count": os.cpu_count(),
        "total_memory_gb": memory.total / 2**30,
        "available_memory_gb": memory.available / 2**30,
        "memory_percent_used": memory.percent,
    }


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")
