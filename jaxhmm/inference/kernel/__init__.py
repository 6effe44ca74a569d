"""The kernel engine: regimes without a transition matrix, after Vasilyev (2014)."""
