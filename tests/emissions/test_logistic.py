import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.models_exact import series
from support.models_labelled import logistic

import jaxhmm as jh
from jaxhmm.inputs.series import Rows


def transcribed(emission, y):
    """The docstring, one row and one channel at a time."""
    e, table = jax.device_get(emission), np.zeros((len(y), 2))

    def squash(values):
        return e.width * np.arcsinh((values - e.middle) / e.width)

    raw, y = y.copy(), squash(y)
    for t, row in enumerate(raw):
        seen = ~np.isnan(row)
        gain = e.cov[np.ix_(~seen, seen)] @ np.linalg.inv(e.cov[np.ix_(seen, seen)])
        row[~seen] = e.mean[~seen] + gain @ (row[seen] - e.mean[seen])
        for d, value in enumerate(squash(row)):
            last = [v for v in y[max(t - 2, 0) : t + 1, d] if not np.isnan(v)] or [value]
            steps = np.abs(np.diff(y[max(t - 3, 0) : t + 1, d]))
            steps = [step for step in steps if not np.isnan(step)] or [e.step[d]]
            pace = np.log(np.mean(steps) / e.step[d] + 0.1)
            table[t] += e.slopes[:, :, d] @ [value, abs(value - e.bends[0, d]), np.mean(last), pace]
        table[t] = seen.mean() * (table[t] + e.intercept)
    return table


def test_evidence_matches_a_transcription_with_rows_channels_and_lags_missing():
    emission, y = logistic(), series(2)
    y[28:33, 1] = np.nan
    table = jax.jit(lambda y: emission.log_evidence(Rows(y), emission.blank_history())[0])(y)
    assert_allclose(table, transcribed(emission, y), atol=1e-5)
    assert not table[7].any()


def test_slopes_that_do_not_fit_the_features_are_refused():
    with pytest.raises(
        ValueError, match=r"`slopes` has shape \(2, 2, 1\), but must be \(2, 1, 1\)"
    ):
        jh.Logistic([0, 0], np.zeros((2, 2, 1)), [0], [[1]])
    with pytest.raises(ValueError, match="`spans` needs `step`"):
        jh.Logistic([0, 0], np.zeros((2, 3, 1)), [0], [[1]], spans=(4,))
