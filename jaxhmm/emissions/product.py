"""Independent emissions side by side, each on its own channels."""

import itertools
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import numpy as np

from jaxhmm.core.parameters import static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.composite import Child, Composite
from jaxhmm.emissions.recursive.base import RecursiveEmission


class Product(Composite):
    """Independent emissions side by side, such as a step length and a turning angle.

    Args:
        parts: The emissions, all with the same regimes. Each sees the lags of its own channels,
            and each that has regressors sees all of them.
        channels: For each part, the columns of `y` that it emits. By default they follow one
            another.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.Product([jh.Gaussian([0, 3], [1, 1]), jh.Poisson([2, 9])]).n_channels
        2
    """

    parts: tuple[Emission, ...] = eqx.field(converter=tuple)
    channels: tuple[tuple[int, ...], ...] | None = static(default=None)

    def __check_init__(self) -> None:
        if not self.parts or not all(isinstance(part, Emission) for part in self.parts):
            raise ValueError("`parts` must be a list of emissions, such as [Gaussian(mean, sd)].")
        if len(counts := {part.n_regimes for part in self.parts}) > 1:
            raise ValueError(f"The parts must have the same regimes, but have {sorted(counts)}.")
        if len({part.n_exog for part in self.parts} - {0}) > 1:
            raise ValueError("The parts that have regressors must have the same number of them.")
        if any(part.memory or part.reads_log_table for part in self.parts):
            raise ValueError("Neither Hamilton's form nor `Precomputed` can be part of a product.")
        for part in self.parts:
            if isinstance(part, RecursiveEmission):
                raise ValueError(
                    f"{type(part).__name__} has a state that follows the whole series, "
                    "so it cannot be part of a product."
                )
        widths = [part.n_channels for part in self.parts]
        if self.channels is not None and (
            [np.size(own) for own in self.channels] != widths
            or sorted(np.hstack(self.channels)) != list(range(sum(widths)))
        ):
            raise ValueError(f"`channels` must name each column once, in groups of sizes {widths}.")

    def children(self) -> list[Child]:
        ends = itertools.accumulate((part.n_channels for part in self.parts), initial=0)
        channels = self.channels or [range(*span) for span in itertools.pairwise(ends)]
        each = enumerate(zip(self.parts, channels, strict=True))
        return [Child(f"parts[{n}].", part, np.array(own, ndmin=1)) for n, (part, own) in each]

    def with_children(self, emissions: Sequence[Emission]) -> Self:
        return self.replace(parts=tuple(emissions))
