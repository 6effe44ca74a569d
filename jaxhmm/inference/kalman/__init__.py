"""Switching linear systems: Kim's (1994) filter, and Blom and Bar-Shalom's (1988) IMM."""
