"""Fitting the switching Gaussian-process state-space model."""
