"""A device's ledger as people read it: one line, or a table over time."""

from rich.console import RenderableType

from stormlog._analysis.ledger.accounts import Account, labelled
from stormlog._analysis.peak.devices import DeviceUse
from stormlog._base.text import duration, size
from stormlog._reports.terminal import table

_COLUMNS = 4


def ledger_line(accounts: list[Account], use: DeviceUse) -> list[RenderableType]:
    # Ranks may each call a different GPU "cuda:0".
    account = min(
        (account for account in accounts if account.device == use.name),
        key=lambda account: abs(account.at_peak.known("live", "job") - (use.peak_bytes or 0)),
        default=None,
    )
    if account is None:
        return []
    words = " | ".join(f"{label} {size(part)}" for label, part in labelled(account.at_peak).items())
    if account.total_bytes not in (None, use.capacity_bytes):
        words += f", of the device's {size(account.total_bytes)}"
    return [table(("",), [(words,)]).indented(12)]


def ledger_table(account: Account, *, is_ambiguous: bool) -> RenderableType:
    last = len(account.over_time) - 1
    indices = sorted({round(last * (column + 1) / _COLUMNS) for column in range(_COLUMNS)})
    moments = {duration(account.over_time[i].time_s): account.over_time[i] for i in indices if last}
    columns = [labelled(entry) for entry in (account.at_peak, *moments.values())]
    rows = [(f"  {label}", *(size(c[label]) for c in columns)) for label in columns[0]]
    rows.append(("  in all", *(size(sum(column.values())) for column in columns)))
    where = f" ({account.uuid or account.host})" if is_ambiguous else ""
    headers = (
        f"Ledger of {account.device}{where}",
        ">At the peak",
        *(f">{time}" for time in moments),
    )
    return table(headers, rows).indented(2)
