"""Missing lags. An autoregression carries them through a gap as a hidden Gaussian state."""
