"""What `fit_labelled` returns."""

from typing import NamedTuple

from jaxhmm.core.parameters import static
from jaxhmm.core.results import Fit


class Entry(NamedTuple):
    """A candidate's held-out score, and its part in the model."""

    name: str
    brier: float
    accuracy: float
    rows: int
    power: float | None = None
    weight: float = 0.0


class LabelledFit(Fit):
    """`chosen` names one of `candidates`. `held_out` says how rows were held out."""

    chosen: str = static(kw_only=True)
    candidates: tuple[Entry, ...] = static(kw_only=True)
    held_out: str = static(kw_only=True)
    remarks: tuple[str, ...] = static(default=(), kw_only=True)

    def details(self) -> list[str]:
        width = max(len(entry.name) for entry in self.candidates)
        lines = [
            f"Chosen: {self.chosen}",
            f"Scores on held-out rows ({self.held_out}); a lower Brier score is better:",
            f"{'candidate':<{width}}   Brier  accuracy    rows  power  weight",
        ]
        for name, brier, accuracy, rows, power, weight in self.candidates:
            part = f"{f'{power:g}' if power else '':>5}  {f'{weight:.3g}' if weight else '':>6}"
            line = f"{name:<{width}}  {brier:.4f}  {accuracy:8.1%}  {rows:6d}  {part}"
            lines.append(line.rstrip())
        return [*lines, *self.remarks]
