"""Refit as time passes, and keep only what could have been known at each row."""

from jaxhmm.evaluation.backtest.walk import walk_forward

__all__ = ["walk_forward"]
