"""Estimating models from data, with any engine."""
