"""Read the shares of a job's processes, also while a census's copy takes its part of each page."""

from collections.abc import Collection, Mapping

from stormlog._process.host.listing import newest_pid
from stormlog._process.host.process import Memory, Share, census_of, read_share


class Shares:
    def __init__(self) -> None:
        # Each process's last reading with no copy about, and its resident size then.
        self._sound: dict[int, tuple[Share, int]] = {}

    def read(self, memories: Mapping[int, Memory]) -> tuple[dict[int, Share], bool]:
        """Those that can be told, and whether the system gave them all."""
        newest, copied = newest_pid(), set(filter(census_of, memories))
        # A reading fails if the process replaces its program just then.
        shares = {pid: share for pid in memories if (share := read_share(pid) or read_share(pid))}
        is_given = len(shares) == len(memories)
        # A copy may have been made meanwhile.
        if newest is None or newest != newest_pid():
            copied.update(filter(census_of, memories))
        if copied:
            return self._carried(shares, memories, copied), is_given
        self._sound = {pid: (share, memories[pid].rss_bytes) for pid, share in shares.items()}
        return shares, is_given

    def _carried(
        self, shares: Mapping[int, Share], memories: Mapping[int, Memory], copied: Collection[int]
    ) -> dict[int, Share]:
        """The last sound readings, with what each process has gained since that no copy affects."""
        carried = {}
        for pid, share in shares.items():
            before, rss_bytes = self._sound.get(pid, (None, 0))
            if pid not in copied:
                shared = before.pss_bytes - before.private_bytes if before else 0
                carried[pid] = share._replace(pss_bytes=share.private_bytes + shared)
            elif before:
                gain = memories[pid].rss_bytes - rss_bytes
                pss_bytes, private_bytes = (max(figure + gain, 0) for figure in before[:2])
                carried[pid] = Share(pss_bytes, private_bytes, share.shmem_bytes)
        return carried
