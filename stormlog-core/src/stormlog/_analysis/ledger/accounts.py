"""Each ledger as a report shows it: at the peak, and at a few moments over time."""

from collections.abc import Sequence

import attrs
import numpy as np

from stormlog._analysis.ledger.ledger import LABELS, Entry, Ledger, ledgers_of
from stormlog._analysis.peak.devices import device_use
from stormlog._model.recording import Recording
from stormlog._model.records import HOST

_MOMENTS = 25


@attrs.frozen(kw_only=True)
class Account:
    device: str
    host: str
    uuid: str | None
    total_bytes: int | None
    at_peak: Entry
    over_time: list[Entry]


def accounts_of(recording: Recording) -> list[Account]:
    """The fullest accelerator first, and the hosts last."""
    accounts = []
    for ledger in ledgers_of(recording):
        use = device_use(recording, ledger.hardware)
        if ledger.is_unused:
            continue
        is_own_figure = use and (ledger.usages or ledger.device == HOST)
        account = Account(
            device=ledger.device,
            host=ledger.hardware.host,
            uuid=next(filter(None, (d.uuid for d in ledger.hardware.described_by())), None),
            total_bytes=ledger.total_bytes,
            at_peak=ledger.at_peak(use.peak_bytes if use and is_own_figure else None),
            over_time=entries(ledger, ledger.times_s[0], ledger.times_s[-1], _MOMENTS),
        )
        if len(labelled(account.at_peak)) > 1:
            accounts.append(account)
    return sorted(accounts, key=lambda a: (a.device == HOST, -a.at_peak.in_use))


def knows_the_jobs_share(recording: Recording) -> bool:
    """Whether the driver's figure was found for each process on each accelerator that it used."""
    usages = [t for ledger in ledgers_of(recording) if not ledger.is_idle for t in ledger.usages]
    return bool(usages) and all(usage.driver for usage in usages)


def entries(ledger: Ledger, start_s: float, end_s: float, count: int) -> list[Entry]:
    found = map(ledger.at, np.linspace(start_s, end_s, count).tolist())
    return list({entry.time_s: entry for entry in found}.values())


def labelled(entry: Entry) -> dict[str, int]:
    """The parts that are known."""
    return {label: entry.known(name) for name, label in labels_of(entry).items()}


def labels_of(entry: Entry) -> dict[str, str]:
    """What to call each part that is known. A remainder is named for what it holds."""
    parts = entry.parts
    unknown = [name for name, part in parts.items() if part is None and name != "fragmented"]
    labels = dict(LABELS)
    if parts.get("fragmented", 0) is None:
        labels["cached"] = "cached, unused"
    if parts.get("live") is not None or "pinned" in parts:
        labels["job"] = "the rest of the job"
    # Beside live tensors, that may be only a part of the job, whose context is then unexplained.
    if parts.get("job") is not None and None in (parts.get("live"), parts.get("free")):
        unknown = [name for name in unknown if name in ("other_processes", "free")]
    if unknown == ["other_processes"] and parts.get("job") is not None:
        labels["unexplained"] = "the job's GPU memory or other processes"
    elif unknown:
        labels["unexplained"] = _either([labels[name].partition(",")[0] for name in unknown])
    return {name: labels[name] for name, part in parts.items() if part is not None}


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
