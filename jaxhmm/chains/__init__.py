"""How the regimes follow one another."""
