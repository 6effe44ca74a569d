"""Draws from the posterior of a Markov-switching model."""
