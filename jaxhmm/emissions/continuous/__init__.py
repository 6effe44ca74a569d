"""Positive values and angles."""
