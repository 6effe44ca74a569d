"""Counts and symbols."""
