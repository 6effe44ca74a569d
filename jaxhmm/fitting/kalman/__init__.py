"""What `fit_kalman` adds to the fit of any model: a start for each of its structures."""
