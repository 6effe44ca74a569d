"""The particle engine: a switching Gaussian-process state-space model (Ajirak et al. 2024)."""
