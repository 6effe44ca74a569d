"""Figures of regimes, forecasts, fits and latent states. Each returns a matplotlib `Figure`."""

from jaxhmm.plot.checks import diagnostics
from jaxhmm.plot.responses import effects, impulse_responses
from jaxhmm.plot.style import stacked
from jaxhmm.plot.timelines import forecast, latent, regimes

__all__ = [
    "diagnostics",
    "effects",
    "forecast",
    "impulse_responses",
    "latent",
    "regimes",
    "stacked",
]
