"""A row of figures, its target and its verdict, as Markdown."""

import statistics
from dataclasses import dataclass

from side_by_side.tools import NotMeasured

COLUMNS = {
    "ours": "Stormlog",
    "0.4.3": "Stormlog 0.4.3",
    "memray": "memray",
    "torch": "PyTorch's profiler",
    "control": "Bare job again",
}


def _line(*cells):
    return f"| {' | '.join(cells)} |"


HEADER = "\n".join(
    [
        _line("Measure", *COLUMNS.values(), "Target", "Verdict"),
        _line("---", *["--:"] * len(COLUMNS), "---", "---"),
    ]
)


def _number(value):
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def quartiles(values):
    return statistics.quantiles(values, method="inclusive") if values[1:] else values * 3


@dataclass
class Row:
    """Each tool's figure is a list of repeats, or the reason why there is none."""

    measure: str
    figures: dict[str, list[float] | NotMeasured]
    unit: str
    most: float | None = None
    most_of_old: float | None = None
    # A cost that comes in rare bursts would not move a median.
    uses_mean: bool = False
    # What the method cannot resolve. A figure that is nearer to its target has no verdict.
    noise: float = 0.0

    def _centre(self, tool):
        return (statistics.mean if self.uses_mean else statistics.median)(self.figures[tool])

    def _cell(self, tool):
        values = self.figures.get(tool)
        if not isinstance(values, list):
            return f"not measured: {values}".replace("|", "\\|") if values else ""
        low, _, high = quartiles(values)
        spread = f" ({_number(low)} to {_number(high)})" if _number(low) != _number(high) else ""
        return f"{_number(self._centre(tool))}{self.unit}{spread}"

    @property
    def is_met(self):
        """None if there is no verdict. What could not be measured has missed its target."""
        needed = ("ours", "0.4.3") if self.most_of_old else ("ours",)
        if not all(isinstance(self.figures[tool], list) for tool in needed):
            return False
        if self.most_of_old:
            return self._centre("ours") <= self.most_of_old * self._centre("0.4.3")
        if self.most is None or abs(self._centre("ours") - self.most) < self.noise:
            return None
        return self._centre("ours") <= self.most

    def __str__(self):
        target = "" if self.most is None else f"{self.most:g}{self.unit}"
        unresolved = (
            f"unresolved (±{_number(self.noise)}{self.unit})" if self.noise and target else ""
        )
        verdict = {True: "met", False: "MISSED", None: unresolved}[self.is_met]
        if self.most_of_old:
            target = f"{self.most_of_old:g} of 0.4.3's"
            if all(isinstance(self.figures[tool], list) for tool in ("ours", "0.4.3")):
                verdict += f" ({self._centre('ours') / self._centre('0.4.3'):.2g})"
        return _line(self.measure, *map(self._cell, COLUMNS), target, verdict)
