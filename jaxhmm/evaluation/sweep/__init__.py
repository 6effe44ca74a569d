"""Run a traceable experiment over a grid, many times, on every device."""

from jaxhmm.evaluation.sweep.running import sweep
from jaxhmm.evaluation.sweep.table import Table

__all__ = ["Table", "sweep"]
