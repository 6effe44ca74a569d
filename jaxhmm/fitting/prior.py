"""A prior that has no units, for every chain and emission."""

import dataclasses
import math
import numbers

from jaxhmm.backend.numerics import is_traced
from jaxhmm.inputs.messages import InputError, Option


@dataclasses.dataclass(frozen=True)
class Prior:
    """A prior in the form of imaginary data, so that it suits any units and any family.

    Args:
        strength: The number of imaginary rows in each regime, drawn from the one-regime fit. Each
            regime also gets so many transitions, spread evenly. 0 is plain maximum likelihood.
        stickiness: The number of imaginary stays in each regime.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.Prior(stickiness=10)
        Prior(strength=1.0, stickiness=10)
    """

    strength: float = 1.0
    stickiness: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if is_traced(value):
                continue
            is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
            if not (is_number and 0 <= value < math.inf):
                raise InputError(Option(name), f" must be a number of at least 0, not {value!r}.")

    @property
    def is_flat(self) -> bool:
        """Whether it leaves the likelihood as it is."""
        values = self.strength, self.stickiness
        return not (is_traced(values) or any(values))
