"""What `fit_labelled` returns."""

from typing import NamedTuple

from jaxhmm.backend.tables import aligned
from jaxhmm.core.parameters import static
from jaxhmm.core.results import Fit


class CandidateScore(NamedTuple):
    """A candidate's held-out score, and its part in the model."""

    name: str
    brier: float
    accuracy: float
    rows: int
    power: float | None = None
    weight: float = 0.0


class LabelledFit(Fit):
    """The result of `fit_labelled`.

    Attributes:
        model: An `HMM` or a `SwitchingGP`.
        log_likelihood: The model's, of the training rows without their labels.
        chosen: The name of the winner among `candidates`.
        candidates: Each one's `name`, held-out `brier` and `accuracy`, scored `rows`, tempering
            `power` and `weight` in the blend.
        held_out: How rows were held out, in words.
        remarks: Further lines of the summary: the forgetting and sharpness that were chosen.
    """

    chosen: str = static(kw_only=True)
    candidates: tuple[CandidateScore, ...] = static(kw_only=True)
    held_out: str = static(kw_only=True)
    remarks: tuple[str, ...] = static(default=(), kw_only=True)

    def details(self) -> list[str]:
        table = [["candidate", "Brier", "accuracy", "rows", "power", "weight"]]
        for name, brier, accuracy, rows, power, weight in self.candidates:
            part = f"{power:g}" if power else "", f"{weight:.3g}" if weight else ""
            table.append([name, f"{brier:.4f}", f"{accuracy:.1%}", str(rows), *part])
        return [
            f"Chosen: {self.chosen}",
            f"Scores on held-out rows ({self.held_out}); a lower Brier score is better:",
            *aligned(table),
            *self.remarks,
        ]
