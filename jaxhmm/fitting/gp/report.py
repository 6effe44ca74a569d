"""What `fit_gp` returns."""

import numpy as np

from jaxhmm.backend.tables import aligned
from jaxhmm.core.parameters import static
from jaxhmm.core.results import Fit


class GPFit(Fit):
    """The result of `fit_gp`.

    Attributes:
        model: The `SwitchingGP`.
        log_likelihood: With labels, the last training pass's estimate of the rows' density given
            them. Without, the filter's estimate of the rows' density.
        converged: Whether that is finite and, without labels, the classes of the rows had settled.
        candidates: Each form that was compared, with its held-out Brier score. The chosen one is
            first.
        class_counts: If the number of classes was found, each number with its score, in nats below
            the chosen one's.
    """

    candidates: tuple[tuple[str, float], ...] = static(default=(), kw_only=True)
    class_counts: tuple[tuple[int, float], ...] = static(default=(), kw_only=True)

    def details(self) -> list[str]:
        model = self.model
        names = [f"class {name}" for name in model.regime_names or range(model.n_regimes)]
        table = [["map", "rows", "length scale", "typical noise sd"]]
        for bank, titles in ((model.dynamics, names), (model.observation, ["channels"])):
            counts = np.asarray(bank.examples.weight).sum(axis=1) @ np.asarray(bank.examples.owner)
            columns = titles, counts, np.asarray(bank.length_scale), np.asarray(bank.noise)
            for title, count, scale, noise in zip(*columns, strict=True):
                scale = f"{scale:g}" if model.n_features else "-"
                table.append([title, f"{count:.0f}", scale, f"{np.median(noise):.3f}"])
        lines = [f"Latent size {model.latent_dim}, {model.n_features} frequencies", *aligned(table)]
        if self.candidates:
            lines.append(
                f"Held-out Brier scores of {len(self.candidates)} forms (chosen, then best):"
            )
            lines += [f"  {score:.4f}  {form}" for form, score in self.candidates[:5]]
        if self.class_counts:
            counts, scores = zip(*self.class_counts, strict=True)
            lines.append("The number of classes was chosen by penalised leave-one-out likelihood:")
            shortfalls = ["nats below best", *(f"{score:.0f}" for score in scores)]
            lines += aligned([["classes", *map(str, counts)], shortfalls])
        return lines
