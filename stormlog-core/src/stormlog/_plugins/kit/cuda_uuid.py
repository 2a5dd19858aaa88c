"""Ask the CUDA driver which GPU an ordinal is, for the frameworks that do not say."""

import os


def cuda_uuid(ordinal: int, model: str | None) -> str | None:
    """NVML's name for `cuda:ordinal`, or None unless the job has itself started the driver."""
    import ctypes

    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        # Under MIG, only the second version gives the instance rather than its GPU.
        read = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or read(raw, device):
            return None
    except (OSError, AttributeError):
        return None
    digits = raw.raw.hex()
    groups = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]
    return "-".join(("MIG" if " MIG " in (model or "") else "GPU", *groups))
