"""What an allocator's count of retries shows."""

from stormlog._base.text import counted

# Choosing cuDNN's algorithms for a new shape tries workspaces that cannot fit.
ALARMING_RETRIES = 3


def retried(count: int) -> str:
    """The count includes retries that failed, and not every failure is counted as one."""
    return f"the allocator had to retry at least {counted(count, 'request')}"
