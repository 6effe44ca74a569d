"""Backtests and simulation experiments."""
